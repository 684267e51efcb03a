//! `make test-rust` runs these against the test double of the CUDA driver.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use pushmesh::{
    AsTensor, AsTensorMut, Device, Dtype, ErrorKind, Paths, Stream, StreamOrder, Tensor,
};
use pushmesh::{View, Worker};

use crate::support::{DEADLINE, LARGE, fails, next, pair, refused};

const GPU: Device = Device::Cuda(0);

#[test]
#[ignore = "needs a CUDA driver"]
fn device_memory_travels_but_is_no_slice() {
    let (worker, server) = pair();
    let memory = worker.alloc_on(GPU, Dtype::INT32, LARGE).unwrap();
    refused(memory.view().unwrap().as_slice::<i32>(), "not in host memory");
    let values: Vec<i32> = (0..LARGE as i32).collect();
    let op = worker.push_pull([values.clone()], [memory]).start().unwrap();
    next(&server).echo().run().unwrap();
    op.wait_timeout(DEADLINE).unwrap();
    assert_ne!(op.paths(), Paths::default());
    let done = op.wait().unwrap();
    assert_ne!(done.output.paths(), Paths::default());

    let [memory] = done.buffers.1;
    // SAFETY: Nothing writes the memory, and it outlives the operation.
    let pointer = unsafe { View::from_raw(memory.as_ptr(), GPU, Dtype::INT32, LARGE) };
    let op = worker.push_pull([Tensor::new(pointer, [2, 4]).offset(8)], ()).start().unwrap();
    assert_eq!(next(&server).slice::<i32>(0).unwrap(), &values[8..16]);
    drop(op);
}

// One test, since a process has only one default stream.
#[test]
#[ignore = "needs a CUDA driver"]
fn operations_and_flags_keep_the_order_of_a_stream() {
    let (worker, server) = pair();
    let mut pinned = worker.alloc_on(Device::CudaHost(0), Dtype::INT64, 3).unwrap();
    let numbers = pinned.view_mut().unwrap().into_slice::<i64>().unwrap();
    numbers[0] = 6;
    let on_host = numbers.as_mut_ptr();
    let sequence = pushmesh::map_pinned(on_host, 0).unwrap();
    let [gate, signal] = [1, 2].map(|index| sequence.wrapping_add(index));
    // SAFETY: They are aligned, and from here on the host uses them only atomically.
    let [open, seen] = [1, 2].map(|index| unsafe { AtomicI64::from_ptr(on_host.add(index)) });

    let stream = Stream::legacy_default(0);
    let hold = stream.hold().unwrap();
    let next_address = || {
        let memory = worker.alloc_on(GPU, Dtype::INT64, 1).unwrap();
        stream.record_use(memory.as_ptr()).unwrap();
        memory.as_ptr()
    };
    assert_ne!(next_address(), next_address());
    // SAFETY: The memory is pinned, and the test waits for the stream's last work.
    unsafe {
        stream.increment(sequence).unwrap();
        stream.wait_flag(gate, sequence, Some(DEADLINE)).unwrap();
    }
    let op = worker.push_pull([[1u8]], ()).stream(stream, StreamOrder::After).start().unwrap();
    op.hold_stream(stream).unwrap();
    // SAFETY: As above.
    unsafe { stream.write_flag(signal, sequence) }.unwrap();

    let briefly = server.select().timeout(Duration::from_millis(50));
    fails(briefly.receive(), ErrorKind::Timeout, "");
    drop(hold);
    fails(briefly.receive(), ErrorKind::Timeout, "");
    open.store(7, SeqCst);
    let request = next(&server);
    assert_eq!(seen.load(SeqCst), 0);
    request.respond(()).run().unwrap();
    op.wait().unwrap();

    let start = Instant::now();
    while seen.load(SeqCst) != 7 {
        assert!(start.elapsed() < DEADLINE, "the stream is still held");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn wrong_memory_and_devices_are_refused() {
    let (worker, mut host) = (Worker::open().unwrap(), [0i64]);
    refused(worker.alloc_on(Device::Cuda(999), Dtype::UINT8, 1), "999");
    let _in_use = worker.alloc_on(GPU, Dtype::UINT8, 1).unwrap();
    refused(pushmesh::map_pinned(host.as_mut_ptr(), 0), "pinned");
}
