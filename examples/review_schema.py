"""The protobuf message of the reader example. In your project, protoc generates such a module from a .proto file."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

_FILE = f"""
    name: "review.proto" package: "acme" syntax: "proto3" dependency: "{timestamp_pb2.DESCRIPTOR.name}"
    enum_type {{
        name: "RecallQuality"
        value {{ name: "RECALL_QUALITY_BLACKOUT" number: 0 }}
        value {{ name: "RECALL_QUALITY_INCORRECT_DIFFICULT" number: 1 }}
        value {{ name: "RECALL_QUALITY_INCORRECT_EASY" number: 2 }}
        value {{ name: "RECALL_QUALITY_CORRECT_DIFFICULT" number: 3 }}
        value {{ name: "RECALL_QUALITY_CORRECT_EASY" number: 4 }}
        value {{ name: "RECALL_QUALITY_PERFECT" number: 5 }}
    }}
    message_type {{
        name: "ItemRecalled"
        field {{ number: 1 name: "event_id" type: TYPE_STRING }}
        field {{ number: 2 name: "occurred_at" type_name: ".google.protobuf.Timestamp" }}
        field {{ number: 3 name: "user_id" type: TYPE_STRING }}
        field {{ number: 4 name: "item_id" type: TYPE_STRING }}
        field {{ number: 5 name: "progress_id" type: TYPE_STRING }}
        field {{ number: 6 name: "recall_quality" type_name: ".acme.RecallQuality" }}
    }}
"""
_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
_added = _pool.AddSerializedFile(text_format.Parse(_FILE, descriptor_pb2.FileDescriptorProto()).SerializeToString())
ItemRecalled = message_factory.GetMessageClass(_added.message_types_by_name["ItemRecalled"])
