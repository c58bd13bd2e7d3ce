#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/buffer.h"
#include "backend/cuda/launcher.h"
#include "backend/cuda/share.h"

namespace reasoning_core::cuda {

// These are the widths of the parts that a row is stacked from, such as queries, keys and values.
// Any that are left over are 0.
using Parts = std::array<int, 4>;

// A Spread is a matrix of activations across the shards. Each shard has room for whole rows, and
// for its share of their columns. The Exchange keeps track of which of the two is up to date.
template <class Local>
class Spread {
 public:
  int columns() const { return whole_.front().columns(); }

 private:
  friend class Exchange;

  // Reading a Spread may gather or cut it, which does not change the values that it stands for.
  mutable std::vector<Local> whole_, shares_;  // [shard]
  mutable bool has_whole_ = true;
  mutable bool has_shares_ = false;
  // The other shards may be reading the shares until this many meetings have passed.
  mutable std::int64_t read_until_ = 0;
  // A share is the shard's share of each of these parts, one after another.
  Parts parts_{};
  int rows_ = 0;
};

// An Exchange moves activations between shards, only when an operation needs them in the other
// form. To gather, all the shards meet, and then each reads the others' memory with a kernel of its
// own. Its functions return a buffer for each shard. With one shard they launch nothing.
class Exchange {
 public:
  explicit Exchange(const std::vector<LaunchQueue*>& queues) : queues_(queues), launcher_(queues) {}

  void meet() {
    launcher_.meet();
    ++meetings_;
  }
  void submit() { launcher_.submit(); }

  // Calls reserve(shard, buffer, columns, spare columns) for each of the buffers.
  template <class Local, class Reserve>
  void reserve(Spread<Local>& spread, int columns, const Reserve& reserve) const {
    spread.whole_.resize(count());
    spread.shares_.resize(count() > 1 ? count() : 0);
    for (int shard = 0; shard < count(); ++shard) {
      reserve(shard, spread.whole_[shard], columns, 0);
      // Each part's share may be a column more than the average.
      if (count() > 1)
        reserve(shard, spread.shares_[shard], columns / count(), 1 + count_of(Parts{}));
    }
  }

  template <class Local>
  std::span<const Local> read(const Spread<Local>& spread, bool as_shares = false) {
    return bring(spread, as_shares);
  }
  // Only the first shard gets the whole rows.
  const BufferOf<float>& read_on_first(const Spread<BufferOf<float>>& spread);

  template <class Local>
  std::span<Local> change(Spread<Local>& spread, bool as_shares = false) {
    bring(spread, as_shares);
    return write(spread, spread.rows_, as_shares, spread.parts_);
  }

  // The caller then overwrites so many rows. Without `parts`, a row is one part.
  template <class Local>
  std::span<Local> write(Spread<Local>& spread, int rows, bool as_shares = false,
                         Parts parts = {}) {
    as_shares = as_shares && count() > 1;
    if (as_shares && meetings_ < spread.read_until_) meet();
    spread.has_whole_ = !as_shares;
    spread.has_shares_ = as_shares;
    spread.parts_ = parts == Parts{} ? Parts{spread.columns()} : parts;
    spread.rows_ = rows;
    return as_shares ? spread.shares_ : spread.whole_;
  }

  // Has `fill` write shares of some rows with these parts, and adds a multiple of those to `total`.
  template <class Fill>
  void add_shares(Spread<BufferOf<float>>& total, int rows, Parts parts, float multiplier,
                  const Fill& fill) {
    bring(total, false);
    fill(write(total, rows, true, parts));
    gather(total, count(), multiplier);
    write(total, rows, false, parts);
  }

  // Returns whether only the shares are up to date, and have equal numbers of consecutive columns.
  template <class Local>
  bool is_evenly_shared(const Spread<Local>& spread) const {
    return !spread.has_whole_ && spread.parts_ == Parts{spread.columns()} &&
           spread.columns() % count() == 0;
  }

 private:
  int count() const { return count_of(queues_); }
  template <class Local>
  std::span<Local> bring(const Spread<Local>& spread, bool as_shares);
  // The first `readers` shards gather. With a `multiplier`, they add to what they have.
  template <class Local>
  void gather(const Spread<Local>& spread, int readers, std::optional<float> multiplier = {});
  template <class Local>
  void cut(const Spread<Local>& spread);

  std::vector<LaunchQueue*> queues_;
  Launcher launcher_;
  std::int64_t meetings_ = 0;
};

}  // namespace reasoning_core::cuda
