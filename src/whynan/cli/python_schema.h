#pragma once

#include "whynan/formats/model/model_file.h"

namespace whynan::cli {

// Asks the TensorFlow, or for text the TensorBoard, that is installed beside whynan.
class PythonSchema final : public TensorFlowSchema {
 public:
  std::filesystem::path op_list() override;
  std::filesystem::path to_binary(std::string_view message_type, const std::filesystem::path& text) override;
  std::filesystem::path to_text(std::string_view message_type, const std::filesystem::path& binary) override;
};

}  // namespace whynan::cli
