#include "backend/cuda/attention_schedule.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

#include "base/numeric.h"

namespace reasoning_core::cuda {
namespace {

// Queries that share few of a span's pages would make one long piece, in which most warps idle.
constexpr int kPieceVisits = 2 * kSpanPages;
constexpr int kMostSpansInTask = 64;

// Returns how many spans each task should take of chains with these numbers of spans. Long tasks
// start their pipelines less often, and short ones share out more evenly.
int spans_in_task(const std::vector<int>& chains, int at_once) {
  // Starting a task takes about as long as this many pages do.
  constexpr int kStartPages = 4;
  int best = 1;
  int least_time = std::numeric_limits<int>::max();
  const int longest = std::min(std::ranges::max(chains), kMostSpansInTask);
  for (int spans = 1; spans <= longest; ++spans) {
    int tasks = 0;
    for (const int chain : chains) tasks += ceil_div(chain, spans);
    const int time = ceil_div(tasks, at_once) * (spans * kSpanPages + kStartPages);
    if (time < least_time) std::tie(best, least_time) = std::pair(spans, time);
  }
  return best;
}

}  // namespace

void AttentionSchedule::build(const AttentionPlan& plan, const Limits& limits) {
  plan_ = &plan;
  limits_ = limits;
  queries.clear();
  for (const auto& [row, position] : plan.queries)
    queries.push_back({row, position, kFoldedInBlock});
  visits.clear();
  waves.assign(1, {});
  cut_tiles();
  find_pieces();
  for (const TaskKind kind : {TaskKind::kFew, TaskKind::kMany}) {
    if (limits.folds) choose_whole_tiles(kind);
  }
  for (const Tile& tile : tiles_) {
    if (tile.is_whole) {
      waves.back().tasks[index_of(kind_of(tile.end - tile.begin))].push_back(
          task_of(tile.pieces, tile.begin, tile.end));
    } else {
      add_to_wave(tile);
    }
  }
  close_wave();
}

int AttentionSchedule::spans_of(int query) const {
  const int position = queries[query].position;
  return position / kSpanTokens + 1 - first_span_of(position, plan_->view.window);
}

TaskKind AttentionSchedule::kind_of(int rows) const {
  return rows <= limits_.rows[index_of(TaskKind::kFew)] ? TaskKind::kFew : TaskKind::kMany;
}

// A tile ends where two neighbouring queries share the fewest spans, since each side of a cut reads
// those for itself.
void AttentionSchedule::cut_tiles() {
  const int count = count_of(queries);
  // Entry q counts the spans that the queries q - 1 and q share.
  std::vector<int> shared(count + 1);
  for (const AttentionPlan::Task& task : plan_->tasks) {
    ++shared[task.begin + 1];
    --shared[task.end];
  }
  std::partial_sum(shared.begin(), shared.end(), shared.begin());
  tiles_.clear();
  for (int begin = 0; begin < count; begin = tiles_.back().end) {
    const int last_end = std::min(count, begin + limits_.rows[index_of(TaskKind::kMany)]);
    int cut = begin + 1;
    for (int end = cut + 1; end <= last_end && shared[cut] > 0; ++end) {
      // A tie goes to the later cut, so that the queries of one prompt fill their tiles.
      if (shared[end] <= shared[cut]) cut = end;
    }
    tiles_.push_back({begin, cut});
  }
}

void AttentionSchedule::find_pieces() {
  found_.clear();
  for (const AttentionPlan::Task& task : plan_->tasks) {
    auto tile = std::ranges::upper_bound(tiles_, task.begin, {}, &Tile::end);
    for (; tile != tiles_.end() && tile->begin < task.end; ++tile)
      add_pieces(task, std::max(task.begin, tile->begin), std::min(task.end, tile->end), *tile);
  }
}

// The plan has parents before their children, so each query's pieces come in the order of its
// spans.
void AttentionSchedule::add_pieces(const AttentionPlan::Task& source, int begin, int end,
                                   Tile& tile) {
  const int first = count_of(found_);
  for (int index = source.first_visit; index < source.end_visit; ++index) {
    const AttentionPlan::Visit& visit = plan_->visits[index];
    if (visit.begin < end && visit.end > begin) found_.push_back(visit);
  }
  const int count = count_of(found_) - first;
  if (count > kPieceVisits) {
    found_.resize(first);
    add_pieces(source, begin, (begin + end) / 2, tile);
    add_pieces(source, (begin + end) / 2, end, tile);
  } else if (count > 0) {
    tile.pieces.push_back({begin, end, source.span, first, count_of(found_)});
    tile.visits += count;
  }
}

// A whole tile cannot be shared out. So the tiles are dealt out, longest first, to the tasks that
// run at once, and one stays whole unless that would take its task far beyond an even share of the
// work.
void AttentionSchedule::choose_whole_tiles(TaskKind kind) {
  constexpr double kBeyondShare = 1.3;
  const int at_once = limits_.at_once[index_of(kind)];
  std::vector<Tile*> own;
  double share = 0;
  for (Tile& tile : tiles_) {
    if (kind_of(tile.end - tile.begin) != kind) continue;
    share += static_cast<double>(tile.visits) / at_once;
    const auto fork = std::ranges::adjacent_find(tile.pieces, std::greater_equal{}, &Piece::span);
    if (fork == tile.pieces.end()) own.push_back(&tile);
  }
  std::ranges::sort(own, std::greater{}, &Tile::visits);
  std::priority_queue loads(std::greater{}, std::vector<int>(at_once));
  for (Tile* tile : own) {
    const int load = loads.top() + tile->visits;
    tile->is_whole = tile->pieces.size() == 1 || load <= kBeyondShare * share;
    if (!tile->is_whole) continue;
    loads.pop();
    loads.push(load);
  }
}

void AttentionSchedule::add_to_wave(const Tile& tile) {
  int results = 0;
  for (int query = tile.begin; query < tile.end; ++query) results += spans_of(query);
  if (results > limits_.results && tile.end - tile.begin > 1) {
    const int middle = (tile.begin + tile.end) / 2;
    add_to_wave(part_of(tile, tile.begin, middle));
    add_to_wave(part_of(tile, middle, tile.end));
    return;
  }
  if (waves.back().results > 0 && waves.back().results + results > limits_.results) {
    close_wave();
    waves.emplace_back();
  }
  Wave& wave = waves.back();
  for (int index = tile.begin; index < tile.end; ++index) {
    ScheduledQuery& query = queries[index];
    query.results = wave.results - first_span_of(query.position, plan_->view.window);
    wave.results += spans_of(index);
    wave.to_fold.push_back(query);
  }
  for (const Piece& piece : tile.pieces)
    loose_[index_of(kind_of(piece.end - piece.begin))].push_back(piece);
}

AttentionSchedule::Tile AttentionSchedule::part_of(const Tile& tile, int begin, int end) {
  Tile part{begin, end};
  for (Piece piece : tile.pieces) {
    piece.begin = std::max(piece.begin, begin);
    piece.end = std::min(piece.end, end);
    if (piece.begin < piece.end) part.pieces.push_back(piece);
  }
  return part;
}

// The longest tasks come first, so that the short ones fill the gaps at the end.
void AttentionSchedule::close_wave() {
  for (const TaskKind kind : {TaskKind::kFew, TaskKind::kMany}) {
    add_chains(loose_[index_of(kind)], kind);
    loose_[index_of(kind)].clear();
    std::ranges::sort(waves.back().tasks[index_of(kind)], {}, [](const ScheduledTask& task) {
      return std::pair(task.first_visit - task.end_visit, task.first_visit);
    });
  }
}

// A chain is the pieces that have the same queries. Each is cut into tasks of about equal lengths.
void AttentionSchedule::add_chains(std::vector<Piece>& pieces, TaskKind kind) {
  if (pieces.empty()) return;
  const auto queries_of = [](const Piece& piece) { return std::pair(piece.begin, piece.end); };
  std::ranges::sort(pieces, {}, [](const Piece& piece) {
    return std::tuple(piece.begin, piece.end, piece.span);
  });
  std::vector<int> chains;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (i == 0 || queries_of(pieces[i]) != queries_of(pieces[i - 1])) chains.push_back(0);
    ++chains.back();
  }
  const int spans = spans_in_task(chains, limits_.at_once[index_of(kind)]);
  std::span<const Piece> left = pieces;
  for (int chain : chains) {
    for (int tasks = ceil_div(chain, spans); tasks > 0; --tasks) {
      const int own = ceil_div(chain, tasks);
      waves.back().tasks[index_of(kind)].push_back(
          task_of(left.first(own), left.front().begin, left.front().end));
      left = left.subspan(own);
      chain -= own;
    }
  }
}

ScheduledTask AttentionSchedule::task_of(std::span<const Piece> pieces, int begin, int end) {
  const auto within = [&](int query) { return std::clamp(query, begin, end) - begin; };
  const int first = count_of(visits);
  for (const Piece& piece : pieces) {
    for (int index = piece.first_visit; index < piece.end_visit; ++index) {
      const AttentionPlan::Visit& visit = found_[index];
      visits.push_back({visit.slot, visit.first_position + visit.positions - 1,
                        within(visit.begin) | within(visit.end) << 8, 0});
    }
    visits.back().ends_span = 1;
  }
  return {begin, end, first, count_of(visits)};
}

}  // namespace reasoning_core::cuda
