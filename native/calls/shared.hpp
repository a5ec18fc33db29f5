// Shared ownership among threads that hold the GIL, which spares std::shared_ptr's atomic counts.
#pragma once

#include <cstddef>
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
    made.box_ = new Box(std::forward<Values>(values)...);
    return made;
  }

  explicit operator bool() const { return box_ != nullptr; }
  T& operator*() const { return box_->value; }
  T* operator->() const { return &box_->value; }
  bool is(const Shared& other) const { return box_ == other.box_; }
  bool is_only_owner() const { return box_ && box_->owners == 1; }

 private:
  struct Box {
    template <class... Values>
    explicit Box(Values&&... values) : value(std::forward<Values>(values)...) {}

    // A few spare blocks serve a run of calls: malloc is slow for large ones.
    static void* operator new(size_t bytes) {
      return spare_count > 0 ? spares[--spare_count] : ::operator new(bytes);
    }
    static void operator delete(void* block) {
      spare_count < kSpares ? void(spares[spare_count++] = block) : ::operator delete(block);
    }

    int owners = 1;
    T value;
  };
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kSpares = 0;  // Reuse would hide a use after free.
#else
  static constexpr int kSpares = 16;
#endif
  static inline void* spares[kSpares + 1];
  static inline int spare_count = 0;
  Box* box_ = nullptr;
};

}  // namespace rankmesh
