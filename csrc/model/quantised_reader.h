// Finds the tensors of a quantised matrix, under the names and in the layout that its publisher's
// library gave them. docs/models.md lists the formats.
#pragma once

#include <memory>
#include <string>

#include "model/quantised_matrix.h"
#include "model/stored_tensor.h"

namespace reasoning_core {

class WholeTensors;

class QuantisedReader {
 public:
  QuantisedReader(const StoredTensors& tensors, Quantisation quantisation);

  // `stem` is a matrix's name without ".weight". This is false if the matrix was left in floats.
  bool has(const std::string& stem) const;
  // Throws an error that names the file and the tensor, if one does not fit the others or the
  // config.
  QuantisedMatrix find(const std::string& stem, int outputs, int inputs) const;

 private:
  const StoredTensors* tensors_;
  Quantisation quantisation_;
  std::shared_ptr<WholeTensors> whole_tensors_;
};

}  // namespace reasoning_core
