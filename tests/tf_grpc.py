"""TensorFlow's side of the gRPC tests. Each line of stdin calls a function here, and gets a line of JSON."""

import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.python.debug.lib import debug_service_pb2_grpc, debug_utils, grpc_debug_server
from tensorflow.python.debug.wrappers import grpc_wrapper

v1 = tf.compat.v1
session = None
servicer = None
received = []


def new_session():
    global session
    with tf.Graph().as_default():
        x = v1.placeholder("float32", [None], "x")
        logarithm = tf.math.log(x, "logarithm")  # born
        tf.reduce_sum(logarithm * x, name="total")
        tf.strings.as_string(x, name="words")
        session = v1.Session()


def run(url, values, debug_op="DebugIdentity(gated_grpc=true)", fetch="total:0"):
    options = v1.RunOptions()
    debug_utils.watch_graph(options, session.graph, debug_op, url)
    feed = np.arange(1, values + 1, dtype="f") if isinstance(values, int) else values
    return str(session.run(fetch, {"x:0": feed}, options))


def run_with_source(url, values):
    wrapped = grpc_wrapper.TensorBoardDebugWrapperSession(session, url)
    return [str(wrapped.run("total:0", {"x:0": feed})) for feed in values]


def run_own_debug_node(url):
    with tf.Graph().as_default(), v1.Session() as own:
        x = v1.placeholder("float32", [2])
        watched = tf.raw_ops.DebugIdentityV3(input=x, tensor_name="own:0", debug_urls=[url])
        own.run(watched, {x: [1, 2]})


class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
    def on_core_metadata_event(self, event):
        received.append(json.loads(event.log_message.message))

    def on_graph_def(self, graph_def, device_name, wall_time):
        received.append([node.name[:10] for node in graph_def.node])

    def on_value_event(self, event):
        value = event.summary.value[0]
        array = tf.make_ndarray(value.tensor)
        content = b"".join(array.flat) if array.dtype == object else array.tobytes()
        received.append([value.node_name, str(array.dtype), array.shape, zlib.crc32(content)])
        node, slot, debug_op = value.node_name.split(":")
        if (node, int(slot), debug_op) in servicer.breakpoints:
            received.append("released")
            return debug_service_pb2.EventReply()


def serve():
    global servicer
    servicer = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    # Its own run_server listens on every interface.
    servicer.server = grpc.server(ThreadPoolExecutor(2))
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(servicer, servicer.server)
    port = servicer.server.add_insecure_port("127.0.0.1:0")
    servicer.server.start()
    return f"grpc://127.0.0.1:{port}"


def ask_servicer(method, *arguments):
    getattr(servicer, method)(*arguments)


def take_received():
    taken, received[:] = received[:], []
    return taken


for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        print(json.dumps(globals()[name](*arguments)), flush=True)
    except Exception as error:
        print(json.dumps(repr(error)), flush=True)
