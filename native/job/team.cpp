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
  const i64 chunk =
      Staging::choose_chunk(size, process.options().chunk_bytes, process.oversubscribed());
  return process.segment().open_context(identity, size, chunk, Staging::region_bytes(size, chunk));
}

}  // namespace

Team::Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> slots)
    : process_(std::move(process)),
      segment_(process_->segment()),
      slots_(std::move(slots)),
      rank_(find_rank(slots_, process_->slot_index())),
      context_(open_context(*process_, identity, size())),
      context_id_(context_.context_id) {}

Team::~Team() {
  if (users_ > 0) drop_user();
}

void Team::drop_user() {
  if (--users_ > 0 || process_->forked()) return;
  segment_.close_context(context_, rank_, Staging::region_bytes(size(), context_.chunk_bytes));
  process_->mailbox().request_sweep(context_id_);
}

void Team::break_with(i64 reason) {
  i64 intact = 0;
  if (context_.broken.compare_exchange_strong(intact, reason)) segment_.wake_all();
}

}  // namespace rankmesh
