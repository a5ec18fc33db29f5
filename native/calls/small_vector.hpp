// A sequence whose length is set once, and which allocates nothing if that is short.
#pragma once

#include <memory>

namespace rankmesh {

template <class T, size_t kFew>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(const SmallVector&) = delete;
  ~SmallVector() {
    std::destroy_n(items_, size_);
    if (items_ != few_) ::operator delete(items_);
  }

  void make(size_t size) {
    if (size > kFew) items_ = static_cast<T*>(::operator new(size * sizeof(T)));
    std::uninitialized_default_construct_n(items_, size);
    size_ = size;
  }
  size_t size() const { return size_; }
  T* begin() const { return items_; }
  T* end() const { return items_ + size_; }
  T& operator[](size_t index) const { return items_[index]; }

 private:
  union {
    T few_[kFew];
  };
  T* items_ = few_;
  size_t size_ = 0;
};

}  // namespace rankmesh
