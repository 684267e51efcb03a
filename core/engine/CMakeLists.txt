pushmesh_layer(engine
  SOURCES blame.cc channel.cc completion_queue.cc device_receiver.cc device_sender.cc engine.cc
          journal.cc mesh.cc mesh_report.cc operand.cc operation.cc outbox.cc prepared.cc
  USES pushmesh_cluster pushmesh_kernels pushmesh_transport)
