#include "job/team.hpp"

#include <stdexcept>

#include "job/process.hpp"

namespace rankmesh {
namespace {

int find_rank(const std::vector<int>& slots, int own_slot) {
  if (slots.size() > kMaxMembers) {
    throw std::length_error("a communicator holds at most " + std::to_string(kMaxMembers) +
                            " ranks of one host, not " + std::to_string(slots.size()));
  }
  const auto found = std::ranges::find(slots, own_slot);
  if (found == slots.end()) throw std::invalid_argument("this process is not a member");
  return int(found - slots.begin());
}

Context& open_context(Process& process, const Identity& identity, int size) {
  const Options& options = process.options();
  const bool oversubscribed = process.oversubscribed();
  const i64 chunk = Staging::choose_chunk(size, options.chunk_bytes, oversubscribed);
  return process.segment().open_context(
      identity, size, {chunk, oversubscribed, options.algorithm, options.topology},
      Staging::region_bytes(size, chunk));
}

}  // namespace

Team::Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> slots)
    : process_(std::move(process)),
      segment_(process_->segment()),
      slots_(std::move(slots)),
      rank_(find_rank(slots_, process_->slot_index())),
      context_(open_context(*process_, identity, size())),
      context_id_(context_.context_id),
      tuning_(context_.tuning) {}

Team::~Team() {
  if (users_ > 0) drop_user();
}

void Team::drop_user() {
  if (--users_ > 0 || process_->forked()) return;
  segment_.close_context(context_, rank_, Staging::region_bytes(size(), tuning_.chunk_bytes));
  process_->mailbox().request_sweep(context_id_);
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
  if (context_.broken.compare_exchange_strong(intact, reason)) segment_.wake_all();
}

}  // namespace rankmesh
