#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "borrowed_array.h"
#include "no_gil.h"
#include "whynan/debug_ops/op_spec.h"
#include "whynan/debug_ops/ops.h"
#include "whynan/formats/tensorboard/summary.h"

namespace whynan::python {
namespace {

using tf::Tensor;
// The views borrow from the list's items.
std::vector<std::string_view> views_of(const nb::list& items) {
  std::vector<std::string_view> views(items.size());
  for (size_t index = 0; index < views.size(); ++index) {
    const nb::object item = items[index];
    if (nb::isinstance<nb::bytes>(item)) {
      views[index] = {nb::borrow<nb::bytes>(item).c_str(), nb::borrow<nb::bytes>(item).size()};
    } else if (!nb::try_cast(item, views[index])) {
      throw std::invalid_argument(std::string("expected a string, not ") + nb::inst_name(item).c_str());
    }
  }
  return views;
}

DType known_dtype(std::string_view name) { return dtype_named(name).value_or(DType::kUnknown); }

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init())
      .def_static(
          "borrow",
          [](const BorrowedArray& array, std::string_view dtype) {
            return Tensor::borrow(array.view(dtype));
          },
          nb::keep_alive<0, 1>())
      .def_static("of_strings",
                  [](Shape shape, const nb::list& items) {
                    const std::vector<std::string_view> views = views_of(items);
                    return Tensor::of_strings(std::move(shape), {views.begin(), views.end()});
                  })
      .def_static("uninitialized",
                  [](std::string_view dtype, Shape shape) {
                    return Tensor::uninitialized(
                        dtype == "string" ? tf::kString : tf::data_type_of(known_dtype(dtype)),
                        std::move(shape));
                  })
      .def_ro("shape", &Tensor::shape)
      .def_ro("initialized", &Tensor::initialized)
      .def_prop_ro("dtype",
                   [](const Tensor& tensor) {
                     return tensor.type == tf::kString ? "string" : info(tf::dtype_of(tensor.type)).name;
                   })
      .def("strings",
           [](const Tensor& tensor) {
             nb::list items;
             for (const std::string& item : tensor.strings) items.append(bytes_of(item));
             return items;
           })
      .def("numbers", [](const Tensor& tensor) {
        std::string scratch;
        const std::string_view numbers = tf::dense_bytes(tensor.view(), scratch);
        return nb::bytearray(numbers.data(), numbers.size());
      });
}

void bind_summaries(nb::module_& module) {
  module.def("scalar_summary", [](const Tensor& tags, const Tensor& values) {
    return bytes_of(summary::scalar(tags, values.view()));
  });
  module.def("histogram_summary",
             [](const nb::list& tag, const BorrowedArray& array, std::string_view dtype) {
               std::string summary;
               {
                 const std::string_view name = views_of(tag).at(0);
                 const ReleasedGil unlocked;
                 summary = summary::histogram(name, array.view(dtype));
               }
               return bytes_of(summary);
             });
  module.def("merge_summary",
             [](const nb::list& inputs) { return bytes_of(summary::merge(views_of(inputs))); });
}

}  // namespace

void bind_debug_ops(nb::module_& module) {
  using namespace tfdbg;
  bind_tensor(module);
  bind_summaries(module);

  nb::class_<Watch>(module, "Watch")
      .def("__init__", [](Watch* self, std::string tensor_name, std::string device,
                          const std::vector<std::string>& urls, bool gated) {
        Watch watch{std::move(tensor_name), std::move(device), {}, gated};
        for (const std::string& url : urls) watch.sinks.push_back(sink_for(url));
        new (self) Watch(std::move(watch));
      });
  module.attr("DEFAULT_DEVICE") = kDefaultDevice;

  module.def("identity", identity, NoGil(), nb::keep_alive<0, 1>());
  module.def(
      "nan_count",
      [](const Tensor& input, const Watch& watch, int threads) { return nan_count(input, watch, {threads}); },
      NoGil());
  module.def(
      "numeric_summary",
      [](const Tensor& input, double lower, double upper, bool mute, const Watch& watch, int threads) {
        return numeric_summary(input, {static_cast<float>(lower), static_cast<float>(upper), mute}, watch,
                               {threads});
      },
      NoGil());
  module.def(
      "numeric_summary_v2",
      [](const Tensor& input, int32_t mode, int64_t id, std::string_view dtype, int threads) {
        return numeric_summary_v2(input, Mode{mode}, id, known_dtype(dtype), {threads});
      },
      NoGil());
  module.def("numeric_summary_v2_on_gpu", [](const BorrowedArray& array, std::string_view type, int32_t mode,
                                             int64_t id, std::string_view dtype, int threads) {
    const TensorView input = array.view(type);
    const ReleasedGil unlocked;
    return numeric_summary_v2(input, Mode{mode}, id, known_dtype(dtype), array.scan_options(threads));
  });
  module.def(
      "identity_v2",
      [](const Tensor& input, std::string context_id, std::string op_name, int64_t slot, int32_t mode,
         std::vector<std::string> urls, int64_t buffer_size, std::string run_id, std::string device) {
        identity_v2(input, {std::move(context_id), std::move(op_name), slot, Mode{mode}, std::move(urls),
                            buffer_size, std::move(run_id), std::move(device)});
      },
      NoGil());
  module.def("copy_is_needed",
             [](const Tensor& input, std::string_view tensor_name, const std::vector<std::string>& specs) {
               return copy_is_needed(input, tensor_name, specs);
             });

  nb::class_<OpSpec>(module, "OpSpec")
      .def_ro("name", &OpSpec::name)
      .def_ro("attributes", &OpSpec::attributes)
      .def("text", &OpSpec::text);
  module.def("parse_op_spec", parse_op_spec);
}

}  // namespace whynan::python
