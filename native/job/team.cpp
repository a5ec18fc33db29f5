#include "job/team.hpp"

#include <stdexcept>

#include "job/process.hpp"

namespace rankmesh {
namespace {

int find_rank(const std::vector<int>& seats, int own_seat) {
  if (seats.size() > kMaxMembers) {
    throw std::length_error("a communicator holds at most " + std::to_string(kMaxMembers) +
                            " ranks of one host, not " + std::to_string(seats.size()));
  }
  const auto found = std::ranges::find(seats, own_seat);
  if (found == seats.end()) throw std::invalid_argument("this process is not a member");
  return int(found - seats.begin());
}

Entry& open_entry(Process& process, const Identity& identity, int size) {
  const i64 chunk = Stage::choose_chunk(size, process.options().chunk_bytes, process.crowded());
  return process.segment().open_entry(identity, size, chunk, Stage::region_bytes(size, chunk));
}

}  // namespace

Team::Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> seats)
    : process_(std::move(process)),
      segment_(process_->segment()),
      seats_(std::move(seats)),
      rank_(find_rank(seats_, process_->seat_index())),
      entry_(open_entry(*process_, identity, size())),
      context_(entry_.context) {}

Team::~Team() {
  if (users_ > 0) drop_user();
}

void Team::drop_user() {
  if (--users_ > 0 || process_->forked()) return;
  segment_.close_entry(entry_, rank_, Stage::region_bytes(size(), entry_.chunk_bytes));
  process_->mailbox().request_sweep(context_);
}

void Team::break_with(i64 reason) {
  i64 intact = 0;
  if (entry_.broken.compare_exchange_strong(intact, reason)) segment_.wake_all();
}

}  // namespace rankmesh
