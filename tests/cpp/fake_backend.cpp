#include "fake_backend.h"

#include <numeric>
#include <thread>

#include "base/hash.h"
#include "fake_parts.h"

namespace reasoning_core::test {
namespace {

// A position's KV is hash_step(the sum of the KV before it, its token).
std::uint64_t sum_of_kv(const Tokens& path) {
  std::uint64_t sum = 0;
  for (const Token token : path) sum += hash_step(sum, token);
  return sum;
}

Token draw(std::uint64_t state, std::uint64_t noise_key, int alphabet) {
  return static_cast<Token>(hash_step(state, noise_key) % alphabet);
}

float logprob(std::uint64_t state, Token token) {
  return -static_cast<float>(hash_step(state, token) % 1'000'000);
}

std::shared_ptr<EngineCore> make_core(FakeBackend* backend, const EngineOptions& options,
                                      Vocabulary vocabulary, int context_length,
                                      std::unique_ptr<Storage> storage = nullptr,
                                      draft::Drafters drafters = {}) {
  ModelDescription model;
  model.spec.context_length = context_length;
  model.spec.vocab_size = count_of(vocabulary.pieces);
  model.spec.hidden_size = FakeBackend::kHiddenSize;
  model.spec.layers.resize(3);
  model.vocabulary = std::move(vocabulary);
  return EngineCore::create(std::move(model), std::unique_ptr<Backend>(backend), options,
                            std::move(storage), std::move(drafters));
}

constexpr int kBitsInFloat = 22;

std::vector<float> to_floats(std::uint64_t state) {
  std::vector<float> floats(FakeBackend::kHiddenSize);
  for (float& part : floats) {
    part = static_cast<float>(state % (1 << kBitsInFloat));
    state >>= kBitsInFloat;
  }
  return floats;
}

}  // namespace

Token FakeBackend::expected_token(const Tokens& path, std::uint64_t seed, std::uint64_t index,
                                  int alphabet) {
  std::uint64_t path_hash = 0;
  for (const Token token : path) path_hash = hash_step(path_hash, token);
  return draw(sum_of_kv(path), hash_step(hash_step(hash_step(0, seed), index), path_hash),
              alphabet);
}

float FakeBackend::expected_logprob(const Tokens& path, Token token) {
  return logprob(sum_of_kv(path), token);
}

std::uint64_t* FakeBackend::kv(Slot slot) const {
  if (slot < 0 || slot >= pages_ + host_pages_) throw std::out_of_range("no such slot");
  return reinterpret_cast<std::uint64_t*>(page(slot));
}

std::unique_ptr<PageCopier> FakeBackend::new_copier() const {
  struct Copier final : PageCopier {
    explicit Copier(const FakeBackend* backend) : backend(backend) {}
    void copy(std::span<const PageCopy> copies) override {
      for (const PageCopy& one : copies)
        std::copy_n(backend->page(one.from), kPageAlignment, backend->page(one.to));
    }
    const FakeBackend* backend;
  };
  return std::make_unique<Copier>(this);
}

std::uint64_t FakeBackend::read_path(const Step& step, const Row& row, int end) const {
  std::uint64_t sum = 0;
  int first = row.position / kPageTokens * kPageTokens;
  for (int page = row.page; page >= 0; page = step.pages[page].parent, first -= kPageTokens) {
    const std::uint64_t* values = kv(step.pages[page].slot);
    for (int i = std::min(kPageTokens, end - first); i > 0; --i) sum += values[i - 1];
  }
  return sum;
}

void FakeBackend::launch(const Step& step) {
  if (on_step) on_step(step);
  for (const PageCopy& copy : step.copies) {
    std::copy_n(kv(copy.from), copy.positions, kv(copy.to));
  }
  for (int index = 0; index < count_of(step.rows); ++index) {
    const Row& row = step.rows[index];
    if (!row.writes_kv) continue;
    const int offset = row.position % kPageTokens;
    const std::uint64_t value = hash_step(read_path(step, row, row.position), row.token);
    kv(step.pages[row.page].slot)[offset] = value;
    for (const Mirror& mirror : step.mirrors) {
      if (mirror.row == index) kv(mirror.slot)[offset] = value;
    }
  }
  if (parts_.any()) FakeParts(step, parts_, [this](Slot slot) { return kv(slot); }).run();
  result_.samples.clear();
  for (const Sample& sample : step.samples) {
    if (sample.parent != kNoSample &&
        result_.samples[sample.parent].token == step.rows[sample.row].token) {
      result_.samples[sample.parent].next = count_of(result_.samples);
    }
    result_.samples.push_back(serve(step, sample));
  }
  result_.taps.clear();
  for (const Tap& tap : step.taps) {
    result_.taps.push_back(to_floats(state_of(step, tap.row)));
    if (entropy && tap.layer == 3)
      result_.taps.back()[0] = entropy(step.rows[tap.row].position + 1);
  }
}

std::uint64_t FakeBackend::state_of(const Step& step, int row) const {
  if (step.inputs.empty()) return read_path(step, step.rows[row], step.rows[row].position + 1);
  const std::size_t width = kHiddenSize * (step.inputs_are_features ? 3 : 1);
  std::uint64_t before = 0;
  for (int i = kHiddenSize - 1; i >= 0; --i) {
    before = before << kBitsInFloat | static_cast<std::uint64_t>(step.inputs.at(row * width + i));
  }
  return before + hash_step(before, step.rows[row].token);
}

SampleResult FakeBackend::serve(const Step& step, const Sample& sample) const {
  const int position = step.rows[sample.row].position + 1;
  const std::uint64_t state = state_of(step, sample.row);
  const bool greedy = !sample.options || sample.options->temperature == 0;
  Token drawn = reply ? reply(step.rows[sample.row]) : kNoToken;
  if (drawn == kNoToken)
    drawn = script ? script(position) : draw(state, greedy ? 0 : sample.noise_key, alphabet);
  while (!sample.allowed.empty() && (sample.allowed[drawn / 32] >> drawn % 32 & 1) == 0)
    drawn = (drawn + 1) % alphabet;
  const Token token = sample.forced == kNoToken ? drawn : sample.forced;
  SampleResult result{token, logprob(state, token), {}, {}};
  const int shift = misses && misses(position) ? alphabet / 2 : 0;
  if (entropy) result.entropy = entropy(position);
  for (int rank = 0; rank < std::min(sample.top_logprobs, alphabet); ++rank) {
    result.top_logprobs.push_back(
        {(drawn + shift + rank) % alphabet, rank == 0 ? -0.1F : result.entropy - 4});
  }
  return result;
}

StepResult& FakeBackend::wait() {
  paused_with->hold_if_paused();
  return result_;
}

void FakeBackend::hold_if_paused() {
  std::unique_lock lock(mutex_);
  held_ = paused_;
  changed_.wait(lock, [this] { return !held_; });
}

draft::Drafters FakeDrafting::make(FakeBackend* target) {
  draft::Drafters drafters{.clock = [now = time] { return *now; }};
  target->on_step = [own = *this](const Step& step) {
    *own.time += own.step_time(count_of(step.rows));
  };
  if (suffix) drafters.suffix = std::make_unique<draft::SuffixDrafter>(1 << 20);
  if (model == Model::kNone) return drafters;
  if (model == Model::kHead) {
    drafters.features = std::make_unique<draft::FeatureStore>(std::vector{0, 1, 2},
                                                              FakeBackend::kHiddenSize, 2 * window);
  }
  auto owned =
      std::make_unique<FakeBackend>(pages, 0, model == Model::kSmall ? parts : PartSizes{});
  backend = owned.get();
  backend->alphabet = target->alphabet;
  backend->free_rows = target->free_rows;
  backend->script = target->script;
  backend->reply = target->reply;
  backend->misses = misses;
  backend->paused_with = target;
  backend->on_step = [own = *this](const Step& step) {
    *own.time += own.pass_share * own.step_time(count_of(step.rows));
    *own.model_rows += count_of(step.rows);
  };
  std::vector<Token> ids(256);
  std::iota(ids.begin(), ids.end(), 0);
  drafters.model =
      std::make_unique<draft::DraftModel>(std::move(owned), ids, window, drafters.features.get());
  return drafters;
}

void FakeBackend::pause() {
  const std::scoped_lock lock(mutex_);
  paused_ = true;
}

void FakeBackend::resume() {
  const std::scoped_lock lock(mutex_);
  paused_ = held_ = false;
  changed_.notify_all();
}

bool FakeBackend::in_flight() {
  const std::scoped_lock lock(mutex_);
  return held_;
}

void FakeBackend::finish_step() {
  const std::scoped_lock lock(mutex_);
  held_ = false;
  changed_.notify_all();
}

FakeEngine::FakeEngine(int pages, const EngineOptions& options, Vocabulary vocabulary,
                       int context_length)
    : backend(new FakeBackend(pages)),
      core(make_core(backend, options, std::move(vocabulary), context_length)),
      engine(core) {}

FakeEngine::FakeEngine(FakeBackend* backend, std::unique_ptr<Storage> storage,
                       const EngineOptions& options, draft::Drafters drafters,
                       Vocabulary vocabulary)
    : backend(backend),
      core(make_core(backend, options, std::move(vocabulary), 1 << 17, std::move(storage),
                     std::move(drafters))),
      engine(core) {}

bool FakeEngine::settle() {
  while (!backend->in_flight()) {
    const Stats stats = engine.stats();
    if (stats.runs_running + stats.runs_waiting == 0) return false;
    while_settling();
    std::this_thread::yield();
  }
  return true;
}

bool FakeEngine::step() {
  if (settle()) backend->finish_step();
  return settle();
}

void FakeEngine::check_integrity() const {
  const auto lock = core->lock();
  core->check_integrity();
}

}  // namespace reasoning_core::test
