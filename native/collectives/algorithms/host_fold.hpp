// An all_reduce across hosts, in one step. Each host's arrays are folded before they travel
// (network/span.cpp), and every rank then folds the hosts' results, in the order of the hosts.
#pragma once

#include "collectives/algorithms/reduction.hpp"

namespace rankmesh {

class HostFold final : public Reduction {
 public:
  using Reduction::Reduction;

 private:
  i64 prepare() override {
    set_up(View(call.x));
    host_fold_ = {fold_, count_};
    return call.x.bytes();
  }
  void publish(i64, char* to) override { View(call.x).read(0, call.x.bytes(), to); }
  void consume(i64) override {
    const Span& span = *team().span();
    const char** next = first_step_.sources.data();
    for (const std::vector<int>& host : span.hosts()) {
      *next++ = span.is_remote(host[0]) ? staging_.input(host[0]) : staging_.results();
    }
    const View to(out);
    fold_(to.contiguous() ? to.data() : staging_.scratch(), first_step_.sources.data(),
          int(span.hosts().size()), 0, count_);
    if (!to.contiguous()) to.write(0, out.bytes(), staging_.scratch());
  }
};

}  // namespace rankmesh
