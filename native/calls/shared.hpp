// Shared ownership among threads that hold the GIL, which spares std::shared_ptr's atomic counts.
#pragma once

#include <utility>

namespace rankmesh {

template <class T>
class Shared {
 public:
  Shared() = default;
  Shared(const Shared& other) : box_(other.box_) {
    if (box_) ++box_->owners;
  }
  Shared(Shared&& other) noexcept : box_(std::exchange(other.box_, nullptr)) {}
  Shared& operator=(Shared other) noexcept {
    std::swap(box_, other.box_);
    return *this;
  }
  ~Shared() {
    if (box_ && --box_->owners == 0) delete box_;
  }

  template <class... Values>
  static Shared make(Values&&... values) {
    Shared made;
    made.box_ = new Box{1, T(std::forward<Values>(values)...)};
    return made;
  }

  explicit operator bool() const { return box_ != nullptr; }
  T& operator*() const { return box_->value; }
  T* operator->() const { return &box_->value; }
  bool is_only_owner() const { return box_ && box_->owners == 1; }

 private:
  struct Box {
    int owners;
    T value;
  };
  Box* box_ = nullptr;
};

}  // namespace rankmesh
