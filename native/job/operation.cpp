#include "job/operation.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

void Operation::complete(Failure failure) {
  failure_ = failure;
  Process& process = team_->process();
  const u8 before = state_.fetch_or(kDone);
  if (before & kBackground) process.streams().withdraw();
  if (before & (kWatched | kBackground)) process.seat().wake();
}

}  // namespace rankmesh
