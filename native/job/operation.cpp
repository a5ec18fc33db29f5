#include "job/operation.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

constexpr size_t kOperationBytes = 4 * kKiB;
std::atomic<void*> spare_operation = nullptr;

}  // namespace

void* Operation::operator new(size_t bytes) {
  void* spare = bytes <= kOperationBytes ? spare_operation.exchange(nullptr) : nullptr;
  return spare ? spare : ::operator new(std::max(bytes, kOperationBytes));
}

void Operation::operator delete(void* block) {
#ifndef __SANITIZE_ADDRESS__  // Reuse would hide a use after free.
  block = spare_operation.exchange(block);
#endif
  if (block) ::operator delete(block);
}

void Operation::complete(Failure failure) {
  failure_ = failure;
  Process& process = team_->process();
  const u8 before = state_.fetch_or(kDone);
  if (before & kBackground) process.streams().withdraw();
  if (before & (kWatched | kBackground)) process.seat().wake();
}

}  // namespace rankmesh
