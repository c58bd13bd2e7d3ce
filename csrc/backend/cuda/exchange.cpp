#include "backend/cuda/exchange.h"

#include "backend/cuda/kernels.h"

namespace reasoning_core::cuda {
namespace {

void copy_scale(const BufferOf<float>& /*from*/, BufferOf<float>& /*to*/) {}
void copy_scale(const OperandBuffer& from, OperandBuffer& to) { to.scale = from.scale; }

template <class Element>
Rows<Element> from_column(const BufferOf<Element>& buffer, int column) {
  return {buffer.rows().data + column, buffer.rows().stride};
}

// Returns a job that has no sources yet.
template <class Element>
JoinColumns<Element> join_into(const BufferOf<Element>& to, int column, int rows) {
  return {.to = from_column(to, column), .rows = rows};
}

template <class Element>
void add_source(JoinColumns<Element>& job, const BufferOf<Element>& from, int column, int columns) {
  const int start = job.sources == 0 ? 0 : job.ends[job.sources - 1];
  job.from[job.sources] = from.rows().data + column;
  job.ends[job.sources++] = start + columns;
  job.from_stride = from.rows().stride;
}

}  // namespace

const BufferOf<float>& Exchange::read_on_first(const Spread<BufferOf<float>>& spread) {
  if (!spread.has_whole_) gather(spread, 1);
  return spread.whole_.front();
}

template <class Local>
std::span<Local> Exchange::bring(const Spread<Local>& spread, bool as_shares) {
  if (as_shares && count() > 1) {
    if (!std::exchange(spread.has_shares_, true)) cut(spread);
    return spread.shares_;
  }
  if (!std::exchange(spread.has_whole_, true)) gather(spread, count());
  return spread.whole_;
}

template <class Local>
void Exchange::gather(const Spread<Local>& spread, int readers, std::optional<float> multiplier) {
  meet();
  spread.read_until_ = meetings_ + 1;
  for (int reader = 0; reader < readers; ++reader) {
    LaunchQueue& queue = *queues_[reader];
    copy_scale(spread.shares_[reader], spread.whole_[reader]);
    std::array<int, kMostShards> done{};
    int column = 0;
    for (const int part : spread.parts_) {
      if (part == 0) break;
      auto job = join_into(spread.whole_[reader], column, queue.cover(spread.rows_));
      job.adds = multiplier ? 1 : 0;
      job.multiplier = multiplier.value_or(1);
      for (int shard = 0; shard < count(); ++shard) {
        const int size = Share{shard, count()}.size_of(part);
        add_source(job, spread.shares_[shard], std::exchange(done[shard], done[shard] + size),
                   size);
      }
      queue.add(launch_of(job));
      column += part;
    }
  }
}

template <class Local>
void Exchange::cut(const Spread<Local>& spread) {
  if (meetings_ < spread.read_until_) meet();
  for (int shard = 0; shard < count(); ++shard) {
    const Share share{shard, count()};
    copy_scale(spread.whole_[shard], spread.shares_[shard]);
    auto job = join_into(spread.shares_[shard], 0, queues_[shard]->cover(spread.rows_));
    int column = 0;
    for (const int part : spread.parts_) {
      if (part > 0)
        add_source(job, spread.whole_[shard], column + share.first_of(part), share.size_of(part));
      column += part;
    }
    queues_[shard]->add(launch_of(job));
  }
}

template std::span<BufferOf<float>> Exchange::bring(const Spread<BufferOf<float>>&, bool);
template std::span<OperandBuffer> Exchange::bring(const Spread<OperandBuffer>&, bool);
template void Exchange::gather(const Spread<BufferOf<float>>&, int, std::optional<float>);

}  // namespace reasoning_core::cuda
