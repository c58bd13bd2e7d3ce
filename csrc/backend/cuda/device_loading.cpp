// How a CudaDevice settles its options, deals a model's weights out to its shards and sizes its
// pool.
#include <algorithm>
#include <numeric>

#include "backend/cuda/device.h"
#include "backend/cuda/page_copier.h"
#include "backend/formats.h"
#include "backend/pool_size.h"
#include "base/fail.h"
#include "base/machine.h"

namespace reasoning_core::cuda {
namespace {

// Raise this with any change to the order or the rounding of the arithmetic.
constexpr int kKernelVersion = 2;
// These rows are enough to reach the arithmetic's peak, and few enough to keep decoding smooth.
constexpr int kPrefillChunk = 1024;
constexpr int kFreeRows = 128;
constexpr std::size_t kWaveBytes = std::size_t{256} << 20;

}  // namespace

std::size_t wave_bytes_for(const Gpu& gpu) { return std::min(kWaveBytes, gpu.memory_bytes / 256); }

DeviceSettings settle_device(std::vector<Gpu> gpus, const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options) {
  const std::size_t wave_bytes = wave_bytes_for(gpus.front());
  return {.gpus = std::move(gpus),
          .threads = options.threads.value_or(read_machine_limits().threads()),
          .step_rows = options.max_batch + options.prefill_chunk.value_or(kPrefillChunk),
          .batch = options.max_batch,
          .wave_bytes = wave_bytes,
          .kv_cache_bytes = options.kv_cache_bytes,
          .host_cache_bytes = options.host_cache_bytes,
          .host_numa_node = options.host_numa_node,
          .has_disk = !options.disk_cache.empty(),
          .has_remote = options.remote_store != nullptr,
          .weights = LoadPlan(weights, options),
          .kv_dtype = options.kv_dtype,
          .operands = multiplies_bfloat16(spec, options) ? OperandType::kBf16 : OperandType::kF16,
          .warn = or_stderr(options.on_warning)};
}

CudaDevice::CudaDevice(ModelSpec spec, DeviceSettings settings)
    : spec_(std::move(spec)), settings_(std::move(settings)), exchange_(add_shards()) {
  for (int layer = 0; layer < spec_.layer_count(); ++layer)
    splits_heads_.push_back(splits_heads(spec_, layer));
}

std::vector<LaunchQueue*> CudaDevice::add_shards() {
  std::vector<LaunchQueue*> queues;
  for (const Gpu& gpu : settings_.gpus) {
    const CurrentGpu current(gpu.ordinal);
    for (const Gpu& other : settings_.gpus) allow_access_to(other.ordinal);
    const Share share{count(), count_of(settings_.gpus)};
    queues.push_back(
        &shards_.emplace_back(std::make_unique<Shard>(spec_, share, settings_))->queue());
  }
  return queues;
}

// A step may have been abandoned on its way.
CudaDevice::~CudaDevice() { drain(); }

BackendInfo CudaDevice::info() const {
  const bool is_bf16 = settings_.operands == OperandType::kBf16;
  std::string name = "cuda:";
  std::size_t weight_bytes = 0;
  for (int shard = 0; shard < count(); ++shard) {
    name += concat(shard > 0 ? "," : "", settings_.gpus[shard].ordinal);
    weight_bytes += weight_bytes_of(shard);
  }
  const std::string kernels =
      concat("cuda-", settings_.gpus.front().arithmetic, is_bf16 ? "-in_bf16" : "");
  return {.device = name,
          .arithmetic_id =
              arithmetic_id(kernels, spec_, settings_.weights, kv_format(), kKernelVersion),
          .threads = 1,
          .prefill_chunk = kPrefillChunk,
          .free_rows = kFreeRows,
          .costs = ModelCosts(spec_),
          .pool_pages = first().pages().slots(),
          .host_pages = host_pages_,
          .page_bytes = first().pages().page_bytes(),
          .weight_bytes = weight_bytes,
          .parts = layout().parts(),
          .largest_weight = largest_weight(settings_.operands)};
}

std::unique_ptr<PageCopier> CudaDevice::new_copier() const {
  auto copier = std::make_unique<StreamCopier>();
  each([&](Shard& shard, int s) { copier->add_shard(shard.pages(), settings_.gpus[s].ordinal); });
  return copier;
}

void CudaDevice::check_room(const Weights& weights, Precision precision) const {
  std::size_t held = 0;
  each([&](Shard& shard, int /*s*/) { held += shard.weights().bytes_on_gpu(); });
  check_room_for_update(weights, precision, packed_bytes, held,
                        count() * free_for_each(settings_.gpus));
}

void CudaDevice::drop_weights() {
  wait();
  on_each_gpu([](Shard& shard, int /*s*/) { shard.drop_weights(); });
}

void CudaDevice::start_reloading(const Weights& weights, Precision precision) {
  drop_weights();
  settings_.weights = LoadPlan(weights, {.weights = precision});
  on_each_gpu([](Shard& shard, int /*s*/) { shard.start_loading(); });
}

void CudaDevice::sleep() {
  wait();
  on_each_gpu([](Shard& shard, int /*s*/) { shard.sleep(); });
}

void CudaDevice::wake() {
  on_each_gpu([](Shard& shard, int /*s*/) { shard.wake(); });
}

// Padding would make the share of a small matrix as large as the whole.
CudaDevice::Matrix CudaDevice::plan_matrix(Parts parts) const {
  return {.parts = parts,
          .is_split = count() > 1 && std::reduce(parts.begin(), parts.end()) > kMatrixPadding};
}

CudaDevice::Matrix CudaDevice::load(std::initializer_list<const Linear*> stacked_parts) {
  Parts parts{};
  std::ranges::transform(stacked_parts, parts.begin(),
                         [](const Linear* part) { return part->weight.rows; });
  Matrix matrix = plan_matrix(parts);
  on_each_gpu([&](Shard& shard, int s) {
    matrix.own[s] = shard.load(stacked_parts, matrix.is_split ? Share{s, count()} : Share{});
  });
  return matrix;
}

CudaDevice::Matrix CudaDevice::load_gated(const Linear& gate, const Linear& up) {
  Matrix matrix = plan_matrix({gate.weight.rows, up.weight.rows});
  on_each_gpu([&](Shard& shard, int s) {
    matrix.own[s] = shard.load_gated(gate, up, matrix.is_split ? Share{s, count()} : Share{});
  });
  return matrix;
}

CudaDevice::MatrixSet CudaDevice::load_set(std::span<const Linear* const> matrices) {
  MatrixSet set{};
  on_each_gpu(
      [&](Shard& shard, int s) { set[s] = shard.load_set(Share{s, count()}.of(matrices)); });
  return set;
}

CudaDevice::MatrixSet CudaDevice::load_gated_set(std::span<const Linear* const> gates,
                                                 std::span<const Linear* const> ups) {
  // A gate stored apart from its up projection is rounded once more than an interleaved one. The
  // choice is made here for all shards, so that the bits do not depend on their number.
  const auto have_one_encoding = [&](const Linear* gate, const Linear* up) {
    return settings_.weights.encoding_of(*gate) == settings_.weights.encoding_of(*up);
  };
  const bool apart = !std::ranges::equal(gates, ups, have_one_encoding);
  MatrixSet set{};
  on_each_gpu([&](Shard& shard, int s) {
    const Share share{s, count()};
    set[s] = shard.load_gated_set(share.of(gates), share.of(ups), apart);
  });
  return set;
}

CudaDevice::Vector CudaDevice::load_vector(std::vector<float> values) {
  Vector vector{};
  on_each_gpu([&](Shard& shard, int s) { vector[s] = shard.load_vector(values); });
  return vector;
}

Share CudaDevice::share_of_heads(int layer, int shard) const {
  return splits_heads_[layer] ? Share{shard, count()} : Share{};
}

void CudaDevice::load_key_bias(int layer, const std::vector<float>& bias) {
  const float peak =
      std::abs(std::ranges::max(bias, {}, [](float value) { return std::abs(value); }));
  on_each_gpu([&](Shard& shard, int s) {
    shard.load_key_bias(layer, share_of_heads(layer, s).of(std::span(bias)), peak);
  });
}

void CudaDevice::load_recurrent(int layer, const RecurrentVectors& vectors) {
  on_each_gpu([&](Shard& shard, int s) {
    shard.load_recurrent(
        layer, share_of(vectors, *spec_.layers[layer].recurrent(), share_of_heads(layer, s)));
  });
}

// The pool comes last, so that it is sized from what is really left.
void CudaDevice::finish_loading(const std::function<void(int, int)>& reserve_buffers) {
  const int rows = std::max(settings_.step_rows, LaunchQueue::end_of_range(settings_.batch));
  reserve_buffers(rows, rows);
  on_each_gpu([&](Shard& shard, int /*s*/) { shard.finish_loading(rows); });
  settings_.weights.finish();
  if (first().pages().slots() == 0) allocate_pool();
}

// All the shards have the same slots, so the one with the least room decides how many.
void CudaDevice::allocate_pool() {
  const KvPages& pages = first().pages();
  const std::size_t spare =
      free_for_each(settings_.gpus) * (pages.page_bytes() / pages.own_bytes());
  // Graphs, kernels that load on first use and the rest of the process need some too.
  const int slots = pool_pages(pages.page_bytes(), layout().parts(), settings_.kv_cache_bytes,
                               spare / 10 * 9, spare);
  on_each_gpu([&](Shard& shard, int /*s*/) { shard.pages().allocate(slots); });
  allocate_host_pool();
}

// Containers and virtual machines often pin less than they have. A size that the user chose is then
// refused, and the default is halved until it fits.
void CudaDevice::allocate_host_pool() {
  const std::size_t page = first().pages().page_bytes();
  const std::size_t host_free = read_machine_limits().memory_bytes;
  const std::size_t usual = std::min(host_free / 4, page * first().pages().slots());
  const int wanted = host_pages(page, settings_.host_cache_bytes.value_or(usual), host_free);
  const int staging = staging_slots(page, settings_.has_disk, settings_.has_remote);
  host_pages_ = wanted;
  while (!host_pool_.allocate(page * (host_pages_ + staging), settings_.host_numa_node)) {
    if (settings_.host_cache_bytes || host_pages_ == 0) {
      fail(ErrorCode::kCapacity, "cannot pin ", format_bytes(page * (host_pages_ + staging)),
           " of host memory. Lower host_cache, or raise the limit that `ulimit -l` shows.");
    }
    host_pages_ /= 2;
  }
  on_each_gpu([&](Shard& shard, int /*s*/) { shard.pages().use_host_pool(host_pool_); });
  if (host_pages_ == wanted) return;
  settings_.warn(concat("the host cache is ", format_bytes(page * host_pages_), ", since ",
                        format_bytes(page * wanted),
                        " could not be pinned. Setting host_cache silences this."));
}

}  // namespace reasoning_core::cuda
