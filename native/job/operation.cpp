#include "job/operation.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

// A receive fits the smaller size, which matters when thousands are pending.
constexpr size_t kOperationBytes[] = {3 * kKiB / 2, 4 * kKiB};
static_assert(sizeof(Receive) <= kOperationBytes[0]);
std::atomic<void*> spare_operations[2][4];

}  // namespace

void* Operation::operator new(size_t bytes) {
  if (bytes > kOperationBytes[1]) return ::operator new(bytes);
  const bool is_large = bytes > kOperationBytes[0];
  for (std::atomic<void*>& spare : spare_operations[is_large]) {
    if (!spare.load(std::memory_order_relaxed)) continue;
    if (void* block = spare.exchange(nullptr)) return block;
  }
  return ::operator new(kOperationBytes[is_large]);
}

void Operation::operator delete(void* block, [[maybe_unused]] size_t bytes) {
#ifndef __SANITIZE_ADDRESS__  // Reuse would hide a use after free.
  for (std::atomic<void*>& spare : spare_operations[bytes > kOperationBytes[0]]) {
    if (!spare.load(std::memory_order_relaxed) && !(block = spare.exchange(block))) return;
  }
#endif
  ::operator delete(block);
}

Operation::Operation(std::shared_ptr<Team> team) : team_(std::move(team)) { team_->add_user(); }

Operation::~Operation() {
  if (uses_team_) team_->drop_user();
}

void Operation::complete(Failure failure) {
  failure_ = failure;
  // These two are explained from the team's context, which must last until then.
  uses_team_ = failure.outcome == Outcome::lost || failure.outcome == Outcome::broken;
  if (!uses_team_) team_->drop_user();
  Process& process = team_->process();
  const u8 before = state_.fetch_or(kDone);
  if (before & kBackground) process.streams().withdraw();
  if (before & (kWatched | kBackground)) process.slot().wake();
}

}  // namespace rankmesh
