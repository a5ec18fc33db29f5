#include "job/team.hpp"

#include <stdexcept>

#include "job/consensus.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

int find_rank(const std::vector<int>& slots, int own_slot) {
  const auto found = std::ranges::find(slots, own_slot);
  if (found == slots.end()) throw std::invalid_argument("this process is not a member");
  return int(found - slots.begin());
}

i64 staging_bytes(int size, i64 chunk, const Span* span) {
  if (span && !span->has_collectives) return 0;
  return round_up(Staging::region_bytes(size, chunk), kLargestPage);
}

Context& open_context(Process& process, const Identity& identity, int size, int place,
                      Lineage lineage, const Span* span) {
  const int here = span ? int(span->neighbors().size()) : size;
  if (here > kMaxMembers) {
    throw std::length_error("a communicator holds at most " + std::to_string(kMaxMembers) +
                            " ranks of one host, not " + std::to_string(here));
  }
  const Options& options = process.options();
  const bool oversubscribed = process.oversubscribed();
  const i64 chunk =
      span ? span->chunk() : Staging::choose_chunk(size, options.chunk_bytes, oversubscribed);
  const Tuning tuning{chunk, oversubscribed, options.algorithm, options.topology};
  const i64 bytes = staging_bytes(size, chunk, span) + Consensus::region_bytes(here);
  return process.segment().open_context({identity, here, place, tuning, bytes, lineage},
                                        process.holdings());
}

}  // namespace

Team::Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> slots,
           Lineage lineage, std::shared_ptr<Span> span)
    : process_(std::move(process)),
      segment_(process_->segment()),
      slots_(std::move(slots)),
      span_(std::move(span)),
      rank_(find_rank(slots_, process_->slot_index())),
      context_(open_context(*process_, identity, size(), place_of(rank_), lineage, span_.get())),
      context_id_(span_ ? span_->key : context_.context_id.load()),
      tuning_(context_.tuning) {}

Team::~Team() {
  if (users_ > 0) drop_user();
}

// A look at a link takes as long as many at shared memory, and one that needs the GIL gets nowhere.
int Team::spins(int most) const {
  if (process_->oversubscribed()) return 0;
  return !span_ ? most : span_->link().is_polled ? most / 8 : 0;
}

bool Team::add_user_unless_closed() {
  int users = users_.load();
  while (users > 0 && !users_.compare_exchange_weak(users, users + 1)) continue;
  return users > 0;
}

void Team::drop_user() {
  if (--users_ > 0 || process_->forked()) return;
  if (span_) span_->note_closing(context_.broken, collectives_.next_sequence());
  // A member may have died before it came to open the context.
  for (int rank = 0; rank < size() && segment_.reclaimed() > 0; ++rank) {
    if (!is_remote(rank) && slot(rank).is_reclaimed) context_.freed.add(place_of(rank));
  }
  segment_.close_context(context_, place_of(rank_), process_->holdings());
  process_->mailbox().request_sweep(context_id_);
}

i64 Team::consensus_offset() const {
  return context_.region + staging_bytes(size(), tuning_.chunk_bytes, span_.get());
}

std::vector<Place> Team::places() const {
  const auto [caches_per_node, cores_per_cache] = tuning_.topology;
  std::vector<Place> places;
  for (const int slot : slots_) {
    const int cache = cores_per_cache ? slot / cores_per_cache : 0;
    places.push_back(cores_per_cache ? Place{u16(1 + cache / caches_per_node), u16(1 + cache)}
                                     : segment_.slot(slot).place);
  }
  return places;
}

void Team::break_with(i64 reason) {
  i64 intact = 0;
  if (!context_.broken.compare_exchange_strong(intact, reason)) return;
  segment_.wake_all();
  if (span_) span_->note_change();
}

}  // namespace rankmesh
