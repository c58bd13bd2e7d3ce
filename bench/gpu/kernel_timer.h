// Times single kernels on random data, with the GPU's own clock.
#pragma once

#include "backend/cuda/device.h"
#include "gpu/attention_rig.h"
#include "timing.h"
#include "workloads.h"

namespace reasoning_core::bench {

class KernelTimer {
 public:
  KernelTimer(cuda::Gpu gpu, int repeats) : gpu_(std::move(gpu)), repeats_(repeats) {}

  double copy(std::size_t bytes) {
    const cuda::Stream stream;
    const cuda::DeviceMemory from(bytes);
    const cuda::DeviceMemory to(bytes);
    fill_with_noise(from.data(), bytes, stream);
    return gpu_seconds(stream, [&] { copy_on_gpu(to.data(), from.data(), bytes, stream); });
  }

  // The products take the `copies` of the weights in turn, so that none is still in the cache.
  double matmul(const ModelSpec& spec, int rows, int outputs, int inputs, int copies) {
    const cuda::Stream stream;
    const std::size_t bytes = cuda::packed_bytes({cuda::kF16Format}, outputs, inputs);
    const cuda::DeviceMemory weights(bytes * copies);
    cuda::BufferOf<cuda::Half> in;
    cuda::BufferOf<float> out;
    in.reserve(rows, inputs, stream);
    out.reserve(rows, outputs, stream);
    fill_with_noise(weights.data(), weights.size(), stream);
    fill_with_noise(in.rows().data, sizeof(cuda::Half) * rows * in.rows().stride, stream);
    cuda::LaunchQueue queue(stream);
    cuda::Products products(spec, gpu_.multiprocessors, queue);
    const auto launch = [&] {
      for (int copy = 0; copy < copies; ++copy) {
        const cuda::PackedMatrix matrix{
            .data = weights.data() + copy * bytes,
            .outputs = outputs,
            .inputs = inputs,
            .panels = round_up(outputs, cuda::kMatrixPadding) / cuda::kPanelOutputs};
        products.run(in, rows, std::array{cuda::Products::PackedSegment{matrix, 0}},
                     {cuda::Epilogue::kStore, out.rows()});
      }
      queue.launch_as_graph();
    };
    return gpu_seconds(stream, launch) / copies;
  }

  // It goes through several layers, so that no page is still in the cache from the last time.
  double attention(ModelSpec spec, const Branches& tree) {
    constexpr int kLayers = 8;
    spec.layers.resize(std::min(spec.layer_count(), kLayers));
    const int slots = 1 + std::ranges::max(tree.pages, {}, &StepPage::slot).slot;
    AttentionRig rig(spec, Precision::kAuto, slots, cuda::wave_bytes_for(gpu_));
    rig.plan(tree.pages, tree.rows);
    fill_with_noise(rig.pages.layer(0).data, rig.pages.page_bytes() * slots, rig.stream);
    fill_with_noise(
        rig.attention.queries(),
        sizeof(cuda::Half) * tree.rows.size() * rig.shape().heads * cuda::padded_dim(rig.shape()),
        rig.stream);
    const auto launch = [&] {
      for (int layer = 0; layer < spec.layer_count(); ++layer) rig.enqueue(layer);
      rig.queue.launch_as_graph();
    };
    return gpu_seconds(rig.stream, launch) / spec.layer_count();
  }

 private:
  // The first pass keeps the GPU busy while the timed one is being launched.
  template <class Launch>
  double gpu_seconds(const cuda::Stream& stream, const Launch& launch) const {
    const cuda::Event start;
    const cuda::Event end;
    return median_after_warming(repeats_, [&] {
      launch();
      start.record(stream);
      launch();
      end.record(stream);
      end.wait();
      return end.seconds_since(start);
    });
  }

  static void copy_on_gpu(void* to, const void* from, std::size_t bytes,
                          const cuda::Stream& stream) {
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream.get()),
                "copying");
  }

  // Zeros would draw less power, and so run at a higher clock.
  void fill_with_noise(const void* start, std::size_t bytes, const cuda::Stream& stream) {
    auto* to = static_cast<std::byte*>(const_cast<void*>(start));
    const std::size_t piece = std::min(bytes, std::size_t{1} << 20);
    cuda::PinnedMemory noise;
    noise.grow_to(piece);
    std::uniform_real_distribution<float> unit(-1, 1);
    std::generate_n(noise.data<cuda::Half>(), piece / 2,
                    [&] { return float_to_f16(unit(random_)); });
    stream.upload(to, noise.data(), piece);
    for (std::size_t done = piece; done < bytes; done *= 2)
      copy_on_gpu(to + done, to, std::min(done, bytes - done), stream);
    stream.wait();
  }

  cuda::Gpu gpu_;
  int repeats_;
  std::mt19937 random_{1};
};

}  // namespace reasoning_core::bench
