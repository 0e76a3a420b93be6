whynan_layer(debug_ops
  SOURCES grpc_messages.cc grpc_sink.cc op_spec.cc ops.cc sinks.cc
  TESTS device_ops_test.cc grpc_sink_test.cc ops_test.cc
  USES whynan_formats)
target_link_libraries(whynan_debug_ops PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# The other end of a grpc:// URL.
whynan_layer(debug_server
  SOURCES server/breakpoints.cc server/chunks.cc server/client.cc server/code.cc server/gates.cc
    server/server.cc server/stream.cc
  TESTS server/many_clients_test.cc server/server_test.cc
  USES whynan_debug_ops whynan_conversions)
