"""The installed trace.proto describes what whynan writes, and what it has ever written."""

import re
import struct
import subprocess
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.unknown_fields import UnknownFieldSet
from harness import TESTS, reporting, run

import whynan

PROTO = Path(whynan.__file__).parent / "_native/include/whynan/trace/trace.proto"
SOURCE = TESTS.parent / "src/whynan"
STORED = sorted((TESTS / "stored_traces").glob("*/*/trace"))


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    compiled = tmp_path_factory.mktemp("proto") / "trace.pb"
    subprocess.run(["protoc", f"-I{PROTO.parent}", f"-o{compiled}", PROTO.name], check=True)
    return descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file[0]


@pytest.fixture(scope="module")
def block_type(schema):
    return message_factory.GetMessages([schema])["whynan.trace.Block"]


def assert_all_known(message):
    """A field of the wrong wire type is unknown too, and so is a number that its enum lacks."""
    assert [field.field_number for field in UnknownFieldSet(message)] == [], message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                assert_all_known(item)


def read(trace, block_type):
    """All of a trace's records as one block."""
    whole = block_type()
    for file in sorted([*trace.glob("*.journal"), *trace.glob("*.events")]):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            whole.MergeFromString(data[12 : 12 + length])
            data = data[16 + length :]
    assert_all_known(whole)
    return whole


def assert_agrees(block, report):
    finding = report["findings"][0]
    assert block.version == 1 and block.events and block.sinks and block.runs[-1].HasField("exit_status")
    assert finding["op"] in {site.op for site in block.sites}
    assert finding["step"] in {birth.step for birth in block.births}


def test_a_fresh_trace(block_type):
    report = run("--level", "full", "--out", "trace", TESTS.parent / "examples/train.py").report
    block = read(Path("trace"), block_type)
    assert_agrees(block, report)
    assert any(output.HasField("hash") for event in block.events for output in event.outputs)


@pytest.mark.parametrize("trace", STORED, ids=lambda path: "-".join(path.parts[-3:-1]))
def test_a_stored_trace(trace, block_type):
    assert_agrees(read(trace, block_type), reporting("explain", trace).report)


# No sample has every field and every enum value, so these two compare with the writer's own lists.
def test_the_fields_are_those_of_the_writer(schema):
    lists = re.findall(
        r"^WHYNAN_MEMBERS\((\w+),(.*?)\);", (SOURCE / "trace/schema.h").read_text(), re.M | re.S
    )
    written = {name.removeprefix("Stored"): re.findall(r"&T::(\w+)", members) for name, members in lists}
    messages = {message.name: message.field for message in schema.message_type}
    records = re.search(r"Record =\s+std::variant<(.*?)>", (SOURCE / "trace/records.h").read_text(), re.S)
    in_block = {field.number: field.type_name.split(".")[-1] for field in messages.pop("Block")[2:]}
    assert in_block == dict(enumerate(re.findall(r"\w+", records[1]), 3))
    assert {name: {field.number: field.name for field in fields} for name, fields in messages.items()} == {
        name: dict(enumerate(members, 1)) for name, members in written.items()
    }


def test_the_enums_are_those_of_the_writer(schema):
    text = (SOURCE / "trace/records.h").read_text() + (SOURCE / "tensor/dtype.h").read_text()
    written = {
        name: {(name + value).upper(): int(number) for value, number in re.findall(r"k(\w+) = (\d+)", body)}
        for name, body in re.findall(r"enum class (\w+) : uint8_t \{(.*?)\};", text, re.S)
    }
    assert {
        enum.name: {value.name.replace("_", ""): value.number for value in enum.value}
        for enum in schema.enum_type
    } == {name: values for name, values in written.items() if values}
