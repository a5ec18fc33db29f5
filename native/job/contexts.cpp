// The job's registry of contexts, and giving back what a dead process held.
//
// Each list changes by one last store, and a count rises before a link is made and falls after it
// is cut. So a process that is killed under the lock at most leaks a context.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "job/segment.hpp"
#include "messages/channel.hpp"

namespace rankmesh {
namespace {

void keep_order() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// A lost rank that has broken it already says more than the revocation would.
void mark_revoked(Context& context, i64 reason) {
  if (context.revoked) return;
  if (context.broken >= 0) context.broken = reason;
  context.revoked = reason;
}

}  // namespace

u32& Segment::bucket(const Identity& identity) const {
  return control_->buckets[(identity[0] << 8 | identity[1]) % kBuckets];
}

Context& Segment::open_context(const ContextSpec& spec, Holdings& holdings) {
  std::lock_guard lock(control_->registry_lock);
  Context* const contexts = control_->contexts;
  u32 index = bucket(spec.identity);
  while (index != 0 && contexts[index].identity != spec.identity) index = contexts[index].next;
  Context& context = index != 0 ? contexts[index] : make_context(spec);
  ++context.openers;
  keep_order();
  holdings[index_of(context)] = u16(spec.place + 1);
  return context;
}

Context& Segment::make_context(const ContextSpec& spec) {
  Context* const contexts = control_->contexts;
  const u32 parent = find_parent(spec.lineage);
  u32 index = control_->unused_context;
  if (index != 0) {
    control_->unused_context = contexts[index].next;
  } else if (control_->contexts_made + 1 < kMaxContexts) {
    index = ++control_->contexts_made;
  } else {
    throw std::length_error("a job can hold at most " + std::to_string(kMaxContexts - 1) +
                            " communicators at once; free those that are no longer needed");
  }
  keep_order();
  Context& context = contexts[index];
  context.context_id = ++control_->context_ids_issued * kMaxContexts + index;
  context.broken = context.revoked = contexts[parent].revoked.load();
  context.is_orphan = context.revoked != 0;
  context.is_derived = !spec.lineage.is_successor;
  context.region = allocate(spec.region_bytes);
  context.region_bytes = spec.region_bytes;
  context.region_used = false;
  context.tuning = spec.tuning;
  context.is_single_copy_denied = false;
  context.lost_pool = 0;
  context.identity = spec.identity;
  for (int word = 0; word < RankSet::kWords; ++word) context.freed.word(word) = 0;
  context.members = spec.members;
  context.parent = context.children = context.openers = 0;
  set_parent(context, parent);
  context.next = bucket(spec.identity);
  context.is_open = true;
  keep_order();
  bucket(spec.identity) = index;
  return context;
}

// It also links the source past its closed ancestors, which a chain of duplicates would pile up.
u32 Segment::find_parent(Lineage lineage) {
  if (!lineage.source) return 0;
  Context* const contexts = control_->contexts;
  u32 index = index_of(*lineage.source);
  for (Context& source = contexts[index]; source.parent && !contexts[source.parent].is_open;) {
    set_parent(source, contexts[source.parent].parent);
  }
  if (!lineage.is_successor) return index;
  do index = contexts[index].parent;
  while (index != 0 && contexts[index].revoked);
  return index;
}

void Segment::set_parent(Context& context, u32 parent) {
  ++control_->contexts[parent].children;
  keep_order();
  const u32 former = std::exchange(context.parent, parent);
  keep_order();
  if (former == 0) return;
  --control_->contexts[former].children;
  recycle(former);
}

void Segment::recycle(u32 index) {
  Context* const contexts = control_->contexts;
  while (index != 0 && !contexts[index].is_open && contexts[index].children == 0) {
    const u32 parent = std::exchange(contexts[index].parent, 0);
    contexts[index].next = control_->unused_context;
    keep_order();
    control_->unused_context = index;
    keep_order();
    --contexts[parent].children;
    index = parent;
  }
}

void Segment::close_context(Context& context, int place, Holdings& holdings) {
  context.freed.add(place);
  std::lock_guard lock(control_->registry_lock);
  discard(let_go(context, holdings));
}

sys::Run Segment::let_go(Context& context, Holdings& holdings) {
  holdings[index_of(context)] = 0;
  keep_order();
  --context.openers;
  return retire_if_unused(context);
}

sys::Run Segment::retire_if_unused(Context& context) {
  if (context.openers > 0 || !(context.is_orphan || context.freed.count() == context.members)) {
    return {};
  }
  const u32 index = index_of(context);
  u32* link = &bucket(context.identity);
  while (*link != index && *link != 0) link = &control_->contexts[*link].next;
  if (*link == index) *link = context.next;
  keep_order();
  context.context_id = 0;
  context.is_open = false;
  const sys::Run region{context.region, context.region_used ? context.region_bytes : 0};
  recycle(index);
  return region;
}

// A process that was killed may have recorded only half of a region.
void Segment::discard(sys::Run region) const {
  if (region.start > 0 && region.bytes > 0) file_.discard(region.start, region.bytes);
}

bool Segment::is_open(u64 context_id, int rank) const {
  if (context_id >> 63) return true;  // A Span's key: its communicator may be yet to come.
  const Context& context = control_->contexts[context_id % kMaxContexts];
  return !context.freed.has(rank) && !context.revoked && context.context_id.load() == context_id;
}

void Segment::revoke(Context& context, i64 reason) {
  {
    std::lock_guard lock(control_->registry_lock);
    Context* const contexts = control_->contexts;
    enum Kinship : u8 { unknown, within, outside };
    std::vector<Kinship> kinship(control_->contexts_made + 1);
    kinship[0] = outside;
    kinship[index_of(context)] = within;
    for (u32 index = 1; index < kinship.size(); ++index) {
      u32 known = index;
      while (kinship[known] == unknown) known = contexts[known].parent;
      for (u32 each = index; each != known; each = contexts[each].parent) {
        kinship[each] = kinship[known];
      }
      if (kinship[index] == within) mark_revoked(contexts[index], reason);
    }
    for (u32 index = 1; index < kinship.size(); ++index) {
      Context& each = contexts[index];
      if (kinship[index] != within || &each == &context || !each.is_open) continue;
      each.is_orphan = each.is_derived;
      discard(retire_if_unused(each));
    }
  }
  wake_all();
}

void Segment::record_use(int user, int peer, sys::Run PeerRegions::* kind, sys::Run region) {
  static_assert(sizeof(Holdings) % kLargestPage == 0 && kLargestPage % sizeof(PeerRegions) == 0);
  const i64 at = slot(user).holdings + sizeof(Holdings) + peer * sizeof(PeerRegions);
  const sys::Mapping page = map(at - at % kLargestPage, kLargestPage, "a rank's list of peers");
  reinterpret_cast<PeerRegions*>(page.data() + at % kLargestPage)->*kind = region;
}

void Segment::reclaim(int index) {
  ProcessSlot& dead = slot(index);
  if (dead.is_reclaimed || !dead.check_gone() || dead.liveness_lock.held() || dead.has_closed) {
    return;
  }
  std::lock_guard lock(control_->registry_lock);
  if (dead.is_reclaimed) return;
  if (const i64 offset = dead.holdings) {
    const sys::Mapping mapping = map(offset, kHoldingsRegionBytes, "a lost rank's communicators");
    Holdings& holdings = *reinterpret_cast<Holdings*>(mapping.data());
    for (u32 held = 1; held <= control_->contexts_made; ++held) {
      if (holdings[held] == 0) continue;
      Context& context = control_->contexts[held];
      if (dead.pool_bytes) context.lost_pool = holdings[held];
      context.freed.add(holdings[held] - 1);
      discard(let_go(context, holdings));
    }
    const auto* const used = reinterpret_cast<PeerRegions*>(&holdings + 1);
    for (int peer = 0; peer < slot_count(); ++peer) {
      if (!slot(peer).is_reclaimed) continue;
      discard(used[peer].channel);
      discard(used[peer].pool);
    }
    discard({offset, kHoldingsRegionBytes});
  }
  discard(dead.pool_region());
  discard({dead.wait_state, dead.wait_state ? kWaitStateBytes : 0});
  while (const i64 channel = dead.newest_channel) {
    const ChannelReader reader(*this, channel);
    dead.newest_channel = reader.older_channel();
    discard(reader.region());
  }
  dead.is_reclaimed = true;
  ++control_->reclaimed;
}

}  // namespace rankmesh
