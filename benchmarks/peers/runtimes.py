"""Sessions for a baseline export, configured as each runtime's documentation advises."""

import sys
from queue import SimpleQueue

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO and NNCF would report it


def load_onnxruntime(settings, batch_size=1):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.add_free_dimension_override_by_name("batch", batch_size)
    if settings.get("uint8_input"):
        for name in ("height", "width"):
            options.add_free_dimension_override_by_name(name, settings["card"]["input"][name])
    if settings["provider"] == "CUDAExecutionProvider":
        ort.preload_dlls()
    provider = (settings["provider"], settings.get("provider_options", {}))
    session = ort.InferenceSession(settings["model"], options, [provider], enable_fallback=False)
    assert settings["provider"] in session.get_providers()
    return lambda inputs: session.run(None, inputs)


def read_single_image_model(core, path):
    model = core.read_model(path)
    model.reshape({port.any_name: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
    return model


def load_openvino(settings):
    import openvino

    workers, core = settings["workers"], openvino.Core()
    config = {
        "NUM_STREAMS": workers,
        "INFERENCE_NUM_THREADS": workers * settings["threads"],
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    if settings["precision"] == "float32":
        config["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = core.compile_model(read_single_image_model(core, settings["model"]), "CPU", config)
    idle = SimpleQueue()
    for _ in range(workers):
        idle.put(compiled.create_infer_request())

    def run(inputs):
        request = idle.get()
        if workers > 1:
            request.start_async(inputs, share_inputs=True)
            request.wait()
        else:
            request.infer(inputs, share_inputs=True, share_outputs=True)
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        idle.put(request)
        return outputs

    return run
