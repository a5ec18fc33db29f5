#include "collectives/collective.hpp"

#include "collectives/move.hpp"
#include "collectives/reduction.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

struct Statement {
  static constexpr size_t kMostBytes = 4 * kKiB;
  i32 line;
  u32 file_bytes, note_bytes;
  char text[2 * kMostBytes];
};

}  // namespace

std::unique_ptr<Collective> Collective::make(std::shared_ptr<Team> team, Kind kind, Op op) {
  std::unique_ptr<Collective> made;
  if (kind == Kind::barrier || op == Op::custom) {
    made = std::make_unique<Collective>(std::move(team));
  } else if (is_reduction(kind)) {
    made = std::make_unique<Reduction>(std::move(team));
  } else {
    made = std::make_unique<Move>(std::move(team));
  }
  made->call.kind = kind;
  made->call.op = op;
  return made;
}

void Collective::start() {
  const i64 first_bytes = call.refused ? 0 : prepare();
  if (out && out.bytes() >= kHugePage) team().process().pool().note_use(View(out), out.bytes());
  const i64 most_words = Record::most_words(call, out);
  if (most_words > kInlineWords) {
    long_words_.resize(most_words);
    words_ = long_words_.data();
  }
  record_words_ = Record::write(words_, call, out, pool_offset_) - words_;
  if (rides_with_record(first_bytes, most_words)) {
    Record::announce_payload(words_);
    payload_bytes_ = first_bytes;
  }
  if (is_open) phase_ = Phase::moving;
  sequence_ = queue_.push(*this);
}

void Collective::expose() { team().process().activate(shared_team()); }

// The slot is written in one burst: a peer that polls it takes the line away between slow stores.
void Collective::open() {
  stage_.begin_step();
  if (!call.refused) {
    publish(0, payload_bytes_ > 0 ? reinterpret_cast<char*>(words_ + record_words_)
                                  : stage_.input(rank_));
  }
  std::memcpy(stage_.slot(rank_), words_, 8 * record_words_ + payload_bytes_);
  std::ranges::copy(annex(), stage_.slot(rank_) + record_words_);
  stage_.stamp();
  phase_ = Phase::moving;
}

Collective::Turn Collective::take_turn(int spins) {
  if (phase_ == Phase::queued) {
    if (team().broken()) return finish({Outcome::broken});
    open();
    return Turn::stepped;
  }
  if (phase_ == Phase::differing) {
    if (!has_site()) return Turn::stalled;
    testify();
    return Turn::stepped;
  }
  if (!stage_.all_arrived(spins)) return Turn::stalled;
  stage_.wake_sleepers();
  count_part();
  if (phase_ == Phase::testifying) {
    hear_testimonies();
    return Turn::finished;
  }
  if (step_ == 0) {
    if (const Turn turn = settle_first_step(); steps_ == 0) return turn;
  }
  consume(step_);
  if (++step_ == steps_) {
    // An owner that gave up may have changed its array under this rank's reads.
    return finish(reads_directly_ && team().broken() ? Failure{Outcome::broken} : verdict_);
  }
  stage_.note_zones_used();
  stage_.begin_step();
  stage_.note_zones_used();
  publish(step_, stage_.input(rank_));
  stage_.stamp();
  return Turn::stepped;
}

Collective::Turn Collective::settle_first_step() {
  std::vector<Record>& records = queue_.records;
  for (int rank = 0; rank < size_; ++rank) {
    records[rank] = Record(rank == rank_ ? words_ : stage_.slot(rank), size_);
    if (records[rank].has_array() && !records[rank].has(Record::kPayload)) stage_.note_zones_used();
  }
  verdict_ = agree(records);
  if (!verdict_) verdict_ = check_annexes();
  if (verdict_) {
    for (const Record& record : records) {
      testimonies.emplace_back().record.assign(record.words().begin(), record.words().end());
    }
    phase_ = Phase::differing;
    return Turn::stepped;
  }
  try {
    steps_ = plan();
  } catch (const std::exception&) {
    shortage = std::current_exception();
  }
  if (steps_ > 0) return Turn::stepped;
  team().break_with(-1 - rank_);
  return finish({Outcome::no_memory});
}

void Collective::testify() {
  stage_.begin_step();
  auto& statement = *reinterpret_cast<Statement*>(stage_.slot(rank_));
  statement.line = site().line;
  statement.file_bytes = std::string_view(site().file).copy(statement.text, Statement::kMostBytes);
  statement.note_bytes =
      call.note.copy(statement.text + statement.file_bytes, Statement::kMostBytes);
  stage_.stamp();
  phase_ = Phase::testifying;
}

void Collective::hear_testimonies() {
  for (int rank = 0; rank < size_; ++rank) {
    const auto& statement = *reinterpret_cast<const Statement*>(stage_.slot(rank));
    testimonies[rank].line = statement.line;
    testimonies[rank].file.assign(statement.text, statement.file_bytes);
    testimonies[rank].note.assign(statement.text + statement.file_bytes, statement.note_bytes);
  }
}

Collective::Turn Collective::finish(Failure verdict) {
  verdict_ = verdict;
  return Turn::finished;
}

const char* Collective::direct_source(int rank) {
  const i64* offset = queue_.records[rank].pool_offset;
  if (!offset) return nullptr;
  reads_directly_ = true;
  return team().process().pool().locate(team().seat_index(rank), *offset);
}

bool Collective::detach_input() {
  Array& x = call.x;
  input_copy_ = allocate_block(x.bytes());
  if (!input_copy_) return false;
  View(x).read(0, x.bytes(), input_copy_.get());
  x.lay_over(input_copy_.get());
  return true;
}

Store Collective::choose_store(i64 bytes) const {
  return bytes < 256 * kKiB ? Store::cached : team().process().segment().store_for(bytes * size_);
}

}  // namespace rankmesh
