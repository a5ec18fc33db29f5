// Posted receives or unexpected messages, of which a search finds the oldest that matches.
//
// A search walks a list. If it passes over more than a few items, it moves them to an index, so no
// later search walks them again. Traffic that is matched about in order never pays for the index,
// and any other order costs a hash look-up.
#pragma once

#include <map>
#include <unordered_map>

#include "messages/linked_list.hpp"
#include "messages/wire.hpp"

namespace rankmesh {

// A message's, or with wildcards a receive's.
struct Address {
  // A "pattern" says which fields are wildcards.
  static constexpr int kAnySourceBit = 1, kAnyTagBit = 2, kPatterns = 4;

  i64 tag;
  u64 context_id;
  int source;
  u8 subcontext;

  bool operator==(const Address&) const = default;
  int pattern() const {
    return (source == kAnyRank) * kAnySourceBit + (tag == kAnyTag) * kAnyTagBit;
  }
  Address widened(int pattern) const {
    return {pattern & kAnyTagBit ? kAnyTag : tag, context_id,
            pattern & kAnySourceBit ? kAnyRank : source, subcontext};
  }
  bool covers(const Address& message) const {
    return (tag == message.tag || tag == kAnyTag) && context_id == message.context_id &&
           (source == message.source || source == kAnyRank) && subcontext == message.subcontext;
  }
};

// Neighbouring tags get neighbouring buckets, which is kind to the cache.
struct AddressHash {
  size_t operator()(const Address& address) const noexcept {
    const u64 sender =
        address.context_id << 24 ^ u64(u16(address.source)) << 8 ^ address.subcontext;
    return u64(address.tag) + sender * 0x9e3779b97f4a7c15;
  }
};

template <class Item>
struct Queued : Linked<Item> {
  u64 order = 0;
  bool is_indexed = false;
};

// An item derives from Queued and has an `address()`. Either the items have wildcards, or the
// searches do.
template <class Item, bool kItemsHaveWildcards>
class MatchQueue {
 public:
  bool empty() const { return listed_.empty() && indexed_.empty(); }
  void number(Item& item) { item.order = numbered_++; }
  void push_back(Item& item) { listed_.push_back(item); }  // It is the last to be numbered.

  // Gives an item that was erased its old place.
  void restore(Item& item) {
    listed_.push_back(item);
    index_until(nullptr);
  }

  void erase(Item& item) { item.is_indexed ? erase_indexed(item) : listed_.erase(item); }

  Item* find(const Address& address) {
    if (!indexed_.empty()) {
      if (Item* found = look_up(address)) return found;
    }
    Item* item = listed_.front();
    int passed = 0;
    for (; item && !matches(*item, address); item = item->next) ++passed;
    if (passed > kMostPassed) index_until(item);
    return item;
  }

  void for_each(auto visit) const {
    indexed_.for_each(visit);
    listed_.for_each(visit);
  }

 private:
  static constexpr int kMostPassed = 16;

  static bool matches(const Item& item, const Address& address) {
    return kItemsHaveWildcards ? item.address().covers(address) : address.covers(item.address());
  }
  void for_each_pattern(auto visit) const {
    for (int pattern = 0; pattern < Address::kPatterns; ++pattern) {
      if (patterns_ >> pattern & 1) visit(pattern);
    }
  }
  void for_each_key(const Item& item, auto visit) const {
    if (kItemsHaveWildcards) return visit(item.address());
    for_each_pattern([&](int pattern) { visit(item.address().widened(pattern)); });
  }
  void erase_key(const Address& key, const Item& item) {
    const auto found = index_.find(key);
    if (found == index_.end()) return;
    found->second.erase(item.order);
    if (found->second.empty()) index_.erase(found);
  }

  [[gnu::noinline]] void erase_indexed(Item& item) {
    for_each_key(item, [&](const Address& key) { erase_key(key, item); });
    item.is_indexed = false;
    indexed_.erase(item);
    if (indexed_.empty()) patterns_ = 0;
  }

  [[gnu::noinline]] void index_until(Item* end) {
    while (listed_.front() != end) {
      Item& item = *listed_.front();
      try {
        for_each_key(item, [&](const Address& key) { index_[key][item.order] = &item; });
      } catch (const std::bad_alloc&) {
        for_each_key(item, [&](const Address& key) { erase_key(key, item); });
        throw;
      }
      if (kItemsHaveWildcards) patterns_ |= 1 << item.address().pattern();
      listed_.erase(item);
      indexed_.push_back(item);
      item.is_indexed = true;
    }
  }

  void add_pattern(int pattern) {
    const auto key_of = [&](const Item& item) { return item.address().widened(pattern); };
    try {
      indexed_.for_each([&](Item& item) { index_[key_of(item)][item.order] = &item; });
    } catch (const std::bad_alloc&) {
      indexed_.for_each([&](Item& item) { erase_key(key_of(item), item); });
      throw;
    }
    patterns_ |= 1 << pattern;
  }

  Item* oldest_at(const Address& key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : found->second.begin()->second;
  }

  [[gnu::noinline]] Item* look_up(const Address& address) {
    if (kItemsHaveWildcards) {
      Item* oldest = nullptr;
      for_each_pattern([&](int pattern) {
        Item* const found = oldest_at(address.widened(pattern));
        if (found && (!oldest || found->order < oldest->order)) oldest = found;
      });
      return oldest;
    }
    if (!(patterns_ >> address.pattern() & 1)) add_pattern(address.pattern());
    return oldest_at(address);
  }

  LinkedList<Item> indexed_, listed_;  // All of the first are older than all of the second.
  std::unordered_map<Address, std::map<u64, Item*>, AddressHash> index_;  // Then by order.
  int patterns_ = 0;  // A bit for each that the index has keys of.
  u64 numbered_ = 0;
};

}  // namespace rankmesh
