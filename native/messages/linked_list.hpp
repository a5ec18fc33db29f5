// An intrusive doubly linked list: it allocates nothing, and erases any item in constant time.
#pragma once

namespace rankmesh {

// An item derives from this, and is in at most one list at a time.
template <class Item>
struct Linked {
  Item *previous = nullptr, *next = nullptr;
};

template <class Item>
class LinkedList {
 public:
  bool empty() const { return !front_; }
  Item* front() const { return front_; }

  void push_back(Item& item) {
    item.previous = back_;
    item.next = nullptr;
    (back_ ? back_->next : front_) = &item;
    back_ = &item;
  }
  void erase(Item& item) {
    (item.previous ? item.previous->next : front_) = item.next;
    (item.next ? item.next->previous : back_) = item.previous;
  }
  void for_each(auto visit) const {
    for (Item* item = front_; item; item = item->next) visit(*item);
  }

 private:
  Item *front_ = nullptr, *back_ = nullptr;
};

}  // namespace rankmesh
