pushmesh_layer(engine
  SOURCES blame.cc peer.cc completion_queue.cc device_receiver.cc device_sender.cc engine.cc
          journal.cc context.cc context_report.cc operand.cc operation.cc outbox.cc prepared.cc
  USES pushmesh_cluster pushmesh_kernels pushmesh_transport)
