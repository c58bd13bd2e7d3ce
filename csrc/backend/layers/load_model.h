#pragma once

#include <memory>
#include <utility>

#include "backend/layers/eagle_model.h"
#include "backend/layers/mtp_model.h"
#include "backend/layers/transformer.h"

namespace reasoning_core {

// Loads the weights onto the device, as an EAGLE head, an MTP head or a language model.
template <Device D>
std::unique_ptr<Backend> load_model(std::unique_ptr<D> device, const ModelSpec& spec,
                                    const Weights& weights) {
  std::unique_ptr<DeviceBackend<D>> backend;
  if (weights.eagle) {
    backend = std::make_unique<EagleModel<D>>(std::move(device), spec, weights, *weights.eagle);
  } else if (weights.mtp) {
    backend = std::make_unique<MtpModel<D>>(std::move(device), spec, weights, *weights.mtp);
  } else {
    backend = std::make_unique<Transformer<D>>(std::move(device), spec, weights);
  }
  backend->finish_loading();
  return backend;
}

}  // namespace reasoning_core
