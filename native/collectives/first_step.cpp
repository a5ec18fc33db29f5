#include "collectives/first_step.hpp"

#include "job/team.hpp"

namespace rankmesh {
namespace {

// It leaves out what differs among equal calls: where the array lies, and whether it rides along.
u64 hash_of(const Record& record) {
  u64 hash = 0;
  for (const i64& word : record.words()) {
    i64 counted =
        &word == record.source_word ? record.source().is_remote() + bool(record.source()) : word;
    if (&word == record.words().data()) Record::announce_payload(&counted);
    hash = mix(hash, counted);
  }
  // The tree adds hashes, so those of evenly spaced lengths must not be evenly spaced.
  return mix(mix(mix(hash, 0), 0), 0);
}

void add_sender(Summary& summary, const Record& record, bool is_published) {
  const Source source = record.source();
  i64& longest = is_published && !source ? summary.longest_staged : summary.longest_direct;
  longest = std::max(longest, record.array.bytes());
  summary.any_direct |= bool(source);
  summary.any_remote |= source.is_remote();
}

}  // namespace

FirstStep::FirstStep(Team& team, Staging& staging)
    : team_(team),
      span_(team.span()),
      staging_(staging),
      rank_(team.rank()),
      size_(team.size()),
      is_oversubscribed_(team.tuning().oversubscribed) {}

void FirstStep::open() {
  sources.resize(size_);
  records_.resize(size_);
}

Records FirstStep::load_all() {
  if (!has_all_) {
    for (int rank = 0; staging_.uses_tree() && rank < size_; ++rank) {
      __builtin_prefetch(staging_.header(rank));
    }
    for (int rank = 0; rank < size_; ++rank) load(rank);
  }
  has_all_ = true;
  load(rank_);  // It may have moved since.
  return records_;
}

Records FirstStep::load_senders(const Call& call) {
  if (is_joined(call.kind) && (call.kind != Kind::gather || rank_ == call.root)) return load_all();
  load(rank_);
  if (!has_all_ && is_from_root(call.kind)) load(call.root);
  return records_;
}

Summary FirstStep::compare(const Extension* extension, bool may_leave_joins) {
  const Records records = load_all();
  Summary summary;
  if (!do_calls_match(records)) return summary;
  const Record::Head& head = records[0].head;
  summary.leaves_joins = may_leave_joins && are_joins_quadratic(records);
  summary.agreed = summary.leaves_joins || !check_joins(records);
  for (int rank = 0; rank < size_; ++rank) {
    if (is_from_root(head.kind) && rank != head.root) continue;
    add_sender(summary, records[rank], head.kind != Kind::gather || rank != head.root);
  }
  if (extension && summary.agreed) extension->add_to_summary(summary);
  return summary;
}

void FirstStep::arrive_in_tree(Algorithm algorithm, const Extension* extension) {
  const Record& own = load(rank_);
  staging_.arrive(hash_of(own), [&](bool is_uniform) {
    Summary summary;
    if (is_uniform && !extension && matches_itself(own)) {
      summary.agreed = summary.is_uniform = true;
      add_sender(summary, own, true);
    } else {
      // Another arrival costs ranks that share cores more than the check does.
      summary = compare(extension, !is_oversubscribed_);
    }
    summary.has_result = summary.agreed && algorithm == Algorithm::shared_result &&
                         (is_reduction(own.head.kind) || summary.is_uniform) && !summary.any_direct;
    if (summary.has_result) share_result(own);
    std::memcpy(staging_.summary(), &summary, sizeof summary);
  });
}

void FirstStep::share_result(const Record& own) {
  const i64 bytes = own.array.bytes();
  if (bytes == 0) return;
  load_all();
  for (int rank = 0; rank < size_; ++rank) sources[rank] = published_by(rank);
  char* const result = staging_.shared_result();
  const Kind kind = own.head.kind;
  if (kind == Kind::all_gather) {
    for (int rank = 0; rank < size_; ++rank)
      copy_bytes(result + rank * bytes, sources[rank], bytes);
    return;
  }
  const Fold fold = kernels.find_fold(own.array.dtype(), own.head.op);
  const i64 count = bytes / own.array.itemsize();
  if (!is_scan(kind)) return fold(result, sources.data(), size_, 0, count);
  fold(result, sources.data(), 1, 0, count);
  for (int rank = 1; rank < size_; ++rank) {
    const char* const pair[] = {result + (rank - 1) * bytes, sources[rank]};
    fold(result + rank * bytes, pair, 2, 0, count);
  }
}

}  // namespace rankmesh
