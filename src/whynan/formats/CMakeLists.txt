whynan_layer(formats
  SOURCES tensorflow/event.cc tensorflow/graph_def.cc tensorflow/tensor.cc
    tensorboard/event_file.cc tensorboard/summary.cc
    tfdbg/summary_vectors.cc tfdbg/v1_dump.cc tfdbg/v2_reader.cc tfdbg/v2_records.cc tfdbg/v2_writer.cc
  TESTS tensorflow/tensor_test.cc
  USES whynan_base whynan_health)
target_link_libraries(whynan_formats PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Model files as graphs.
whynan_layer(models
  SOURCES model/model_file.cc onnx/health_outputs.cc onnx/node_writer.cc onnx/read.cc onnx/types.cc onnx/write.cc
    onnx/node_order.cc onnx/one_node.cc onnx/program.cc onnx/survey.cc
    onnx/bounds.cc onnx/growth.cc onnx/lifted_outputs.cc onnx/probed_model.cc
    tf_graph/op_defs.cc tf_graph/read.cc tf_graph/write.cc
  USES whynan_formats whynan_graph whynan_ops)

# Between those formats and traces.
whynan_layer(conversions
  SOURCES import/dataflow.cc import/dump_journal.cc import/dumped_ops.cc import/eager_flow.cc import/frames.cc
    import/import.cc import/run_results.cc import/tf_ops.cc import/v1_import.cc
    import/v2_import.cc export/to_tensorboard.cc export/to_tfdbg2.cc
  TESTS import/import_test.cc
  USES whynan_formats whynan_training nlohmann_json::nlohmann_json)
if(WHYNAN_TESTS)
  target_compile_definitions(conversions_test PRIVATE WHYNAN_REFERENCE="${PROJECT_SOURCE_DIR}/tests/reference")
endif()

# Weight files. libzip brings OpenSSL, so only the native program may link this.
whynan_layer(weights
  SOURCES weights/array.cc weights/blob.cc weights/gguf.cc weights/listing.cc weights/numpy.cc weights/onnx.cc
    weights/pickle.cc weights/recognise.cc weights/safetensors.cc weights/tf_checkpoint.cc weights/torch.cc
    weights/weights.cc weights/zip.cc
  USES whynan_models PkgConfig::WHYNAN_ZIP nlohmann_json::nlohmann_json)

# What trainers log.
whynan_layer(logs
  SOURCES logs/logs.cc logs/trainer_state.cc
  USES whynan_formats nlohmann_json::nlohmann_json)
