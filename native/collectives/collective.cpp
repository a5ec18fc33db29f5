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
  if (most_words > kShortRecordWords) {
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

// The header is written in one burst: a peer that polls it takes the line away between slow stores.
void Collective::open() {
  staging_.begin_step();
  if (!call.refused) {
    publish(0, payload_bytes_ > 0 ? reinterpret_cast<char*>(words_ + record_words_)
                                  : staging_.input(rank_));
  }
  std::memcpy(staging_.header(rank_), words_, 8 * record_words_ + payload_bytes_);
  std::ranges::copy(extension(), staging_.header(rank_) + record_words_);
  staging_.set_flag();
  phase_ = Phase::moving;
}

Collective::Advance Collective::try_step(int spins) {
  if (phase_ == Phase::queued) {
    if (team().broken()) return finish({Outcome::broken});
    open();
    return Advance::stepped;
  }
  if (phase_ == Phase::differing) {
    if (!has_site()) return Advance::stalled;
    report_call();
    return Advance::stepped;
  }
  if (!staging_.all_arrived(spins)) return Advance::stalled;
  staging_.wake_sleepers();
  count_part();
  if (phase_ == Phase::reporting) {
    read_reports();
    return Advance::finished;
  }
  if (step_ == 0) {
    if (const Advance advance = settle_first_step(); steps_ == 0) return advance;
  }
  consume(step_);
  if (++step_ == steps_) {
    // An owner that gave up may have changed its array under this rank's reads.
    return finish(reads_directly_ && team().broken() ? Failure{Outcome::broken} : verdict_);
  }
  staging_.note_buffers_used();
  staging_.begin_step();
  staging_.note_buffers_used();
  publish(step_, staging_.input(rank_));
  staging_.set_flag();
  return Advance::stepped;
}

Collective::Advance Collective::settle_first_step() {
  std::vector<Record>& records = queue_.records;
  for (int rank = 0; rank < size_; ++rank) {
    records[rank] = Record(rank == rank_ ? words_ : staging_.header(rank), size_);
    if (records[rank].has_array() && !records[rank].has(Record::kPayload))
      staging_.note_buffers_used();
  }
  verdict_ = agree(records);
  if (!verdict_) verdict_ = check_extensions();
  if (verdict_) {
    for (const Record& record : records) {
      reports.emplace_back().record.assign(record.words().begin(), record.words().end());
    }
    phase_ = Phase::differing;
    return Advance::stepped;
  }
  try {
    steps_ = count_steps();
  } catch (const std::exception&) {
    shortage = std::current_exception();
  }
  if (steps_ > 0) return Advance::stepped;
  team().break_with(-1 - rank_);
  return finish({Outcome::no_memory});
}

void Collective::report_call() {
  staging_.begin_step();
  auto& statement = *reinterpret_cast<Statement*>(staging_.header(rank_));
  statement.line = site().line;
  statement.file_bytes = std::string_view(site().file).copy(statement.text, Statement::kMostBytes);
  statement.note_bytes =
      call.note.copy(statement.text + statement.file_bytes, Statement::kMostBytes);
  staging_.set_flag();
  phase_ = Phase::reporting;
}

void Collective::read_reports() {
  for (int rank = 0; rank < size_; ++rank) {
    const auto& statement = *reinterpret_cast<const Statement*>(staging_.header(rank));
    reports[rank].line = statement.line;
    reports[rank].file.assign(statement.text, statement.file_bytes);
    reports[rank].note.assign(statement.text + statement.file_bytes, statement.note_bytes);
  }
}

Collective::Advance Collective::finish(Failure verdict) {
  verdict_ = verdict;
  return Advance::finished;
}

const char* Collective::direct_source(int rank) {
  const i64* offset = queue_.records[rank].pool_offset;
  if (!offset) return nullptr;
  reads_directly_ = true;
  return team().process().pool().locate(team().slot_index(rank), *offset);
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
