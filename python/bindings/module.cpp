// minidnn._native: runtime/runtime.h for Python. _native.pyi documents it.
#include <pybind11/numpy.h>

#include "python/bindings/convert.h"
#include "runtime/runtime.h"

namespace minidnn::bindings {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

struct DTypeName {
  const char *name, *numpy;
};
// In DType's order. NumPy has no bf16, so its bits travel as uint16.
constexpr DTypeName kDTypes[] = {
    {"u8", "uint8"}, {"u16", "uint16"}, {"i32", "int32"}, {"f32", "float32"}, {"bf16", "uint16"}};

DType to_dtype(const std::string& name) {
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (name == kDTypes[i].name) return DType(i);
  }
  throw py::value_error("unknown dtype '" + name + "'");
}

py::dtype numpy_dtype(const Tensor& tensor) { return py::dtype(kDTypes[int(tensor.dtype)].numpy); }

void write_array(const Tensor& tensor, const py::array& array) {
  if (!array.dtype().equal(numpy_dtype(tensor)) || array.size() != tensor.size() ||
      !(array.flags() & py::array::c_style)) {
    throw py::value_error("the array must be contiguous, with the tensor's type and number of elements");
  }
  const void* data = array.data();
  const py::gil_scoped_release released;
  write(tensor, data);
}

py::array read_array(const Tensor& tensor) {
  py::array array(numpy_dtype(tensor), std::vector<py::ssize_t>{tensor.n, tensor.h, tensor.w, tensor.c});
  void* data = array.mutable_data();
  {
    const py::gil_scoped_release released;
    read(tensor, data);
  }
  return array;
}

// Wraps a method of Device in its lock.
template <class Result>
auto locked(Result (Device::*method)()) {
  return [method](Device& device) {
    const auto guard = lock(device);
    return (device.*method)();
  };
}

template <class Member>
auto trait(Member Traits::* member) {
  return [member](const Device& device) { return device.traits.*member; };
}

// An op on its way to a program; the wrapper keeps pybind11 from unpacking the variant.
struct BoundOp {
  Op op;
};

// A class whose instances come only from factories. pybind11's own __new__, which pickling calls too, would hand
// Python an uninitialised one.
template <class... Types>
py::class_<Types...> handle_class(py::module_& m, const char* name) {
  const py::custom_type_setup no_new(
      [](PyHeapTypeObject* heap) { heap->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  return py::class_<Types...>(m, name, no_new).def("__reduce__", [name](py::handle) {
    throw py::type_error(std::string("a native ") + name + " cannot be pickled or copied");
  });
}

using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

// An activation's values and slopes at x, on the host.
std::pair<Floats, Floats> evaluate(py::handle named, const std::string& table, const Floats& x) {
  using activations::Table;
  Activation activation = to_activation(named);
  std::vector<float> rows(Table::kRows * Table::kPieces);
  std::memcpy(rows.data(), table.data(), std::min(table.size(), rows.size() * sizeof(float)));
  activation.table = rows.data();
  const std::vector<py::ssize_t> shape(x.shape(), x.shape() + x.ndim());
  Floats values(shape), slopes(shape);
  const float* in = x.data();
  float *value = values.mutable_data(), *slope = slopes.mutable_data();
  activation.visit([&, count = x.size()](auto f) {
    for (py::ssize_t i = 0; i < count; ++i) {
      value[i] = f.value(in[i]);
      slope[i] = f.slope(f.kSlopeFromOutput ? value[i] : in[i]);
    }
  });
  return {values, slopes};
}

void bind_memory(py::module_& m) {
  handle_class<Tensor>(m, "Tensor")
      .def_property_readonly("shape", [](const Tensor& t) { return py::make_tuple(t.n, t.h, t.w, t.c); })
      .def_property_readonly("dtype", [](const Tensor& t) { return kDTypes[int(t.dtype)].name; })
      .def_property_readonly("nbytes", [](const Tensor& t) { return t.bytes(); })
      .def_property_readonly("address", [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data()); })
      .def("write", &write_array)
      .def("read", &read_array);

  handle_class<Buffer, std::shared_ptr<Buffer>>(m, "Buffer")
      .def_readonly("nbytes", &Buffer::bytes)
      .def("view", [](const std::shared_ptr<Buffer>& buffer, size_t offset, const std::string& dtype,
                      std::array<int, 4> shape) {
        if (!buffer) throw py::type_error("a view needs a buffer");
        return view(buffer, offset, to_dtype(dtype), shape);
      });
}

void bind_programs(py::module_& m) {
  handle_class<BoundOp>(m, "Op");
  m.def("op", [](const std::string& name, const py::kwargs& fields) { return BoundOp{to_op(name, fields)}; });

#define MINIDNN_NAME(Name) Name::kName,
  m.def("ops", [] { return std::vector<std::string>{MINIDNN_OPS(MINIDNN_NAME)}; });
#undef MINIDNN_NAME

  handle_class<Program>(m, "Program")
      .def(
          "run", [](Program& program, int times) { program.run(times); }, py::arg("times") = 1, WithoutGil())
      .def(
          "profile",
          [](Program& program, int repeats) {
            std::vector<std::pair<std::string, double>> rows;
            for (const OpProfile& row : program.profile(repeats)) rows.emplace_back(row.kernel, row.seconds);
            return rows;
          },
          WithoutGil());
}

void bind_devices(py::module_& m) {
  handle_class<Device, std::shared_ptr<Device>>(m, "Device")
      .def_property_readonly("description", trait(&Traits::description))
      .def_property_readonly("is_host", trait(&Traits::is_host))
      .def_property_readonly("threads", trait(&Traits::threads))
      .def_property_readonly("bf16", trait(&Traits::bf16))
      .def_property_readonly("channel_multiple", trait(&Traits::channel_multiple))
      .def_property_readonly("input_channel_multiple", trait(&Traits::input_channel_multiple))
      .def_property_readonly("activation_type",
                             [](const Device& d) { return kDTypes[int(d.traits.activation_type)].name; })
      .def("allocate", &allocate, WithoutGil())
      .def("free_memory", locked(&Device::free_memory), WithoutGil())
      .def("synchronize", locked(&Device::synchronize), WithoutGil())
      .def(
          "peak",
          [](Device& device) {
            const Peak peak = locked(&Device::peak)(device);
            return std::pair(peak.flops, peak.bytes_per_second);
          },
          WithoutGil())
      .def("fuses_pool",
           [](Device& device, const py::dict& fields, int h, int w, int in, int out) {
             Window window;
             assign(window, fields);
             return device.fuses_pool(window, h, w, in, out);
           })
      .def(
          "compile",
          [](Device& device, const std::vector<BoundOp>& bound) {
            std::vector<Op> ops;
            for (const BoundOp& entry : bound) ops.push_back(entry.op);
            return std::make_unique<Program>(device.shared_from_this(), ops);
          },
          WithoutGil());

  m.def("open_device", &open_device, WithoutGil());
  m.def("instruction_sets", &instruction_sets);
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  bind_memory(m);
  bind_programs(m);
  bind_devices(m);
  m.def("evaluate", &evaluate);
  m.def("activations", [] {
    std::map<std::string, std::pair<bool, bool>> properties;
    for_each_activation([&](Activation::Kind, auto f) { properties[f.kName] = {f.kMonotonic, f.kSlopeFromOutput}; });
    return properties;
  });
  // Assigning to __class__ would otherwise pass one kind of handle off as another.
  for (const char* name : {"Tensor", "Buffer", "Op", "Program", "Device"}) {
    reinterpret_cast<PyTypeObject*>(m.attr(name).ptr())->tp_flags |= Py_TPFLAGS_IMMUTABLETYPE;
  }
}

}  // namespace minidnn::bindings
