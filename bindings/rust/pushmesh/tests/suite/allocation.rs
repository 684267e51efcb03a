use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

use pushmesh::{Exchange, Tensor};

use crate::support::pair;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: It passes everything on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: The caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: The caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn allocations(body: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    body();
    ALLOCATIONS.get() - before
}

#[test]
fn blocking_calls_allocate_nothing() {
    assert_eq!(allocations(|| drop(std::hint::black_box(Box::new(1)))), 1);
    let (worker, server) = pair();
    let serving = thread::spawn(move || {
        let mut batch = Vec::with_capacity(1);
        allocations(|| {
            let request = server.receive().unwrap();
            let sum = [request.slice::<f32>(0).unwrap().iter().sum::<f32>()];
            request.respond([&sum]).meta(b"sum").run().unwrap();
            server.select().get_batch_into(&mut batch).unwrap();
            batch.pop().unwrap().echo().run().unwrap();
        })
    });
    let (x, mut y, mut z) = ([1.0f32; 6], [0.0f32], [0.0f32; 6]);
    let working = allocations(|| {
        let call = worker.push_pull([Tensor::new(&x, [2, 3])], [&mut y]).name("layer").meta(b"x");
        assert_eq!(call.push_keys(&[9]).run().unwrap().meta(), b"sum");
        worker.push_pull_many([Exchange::new(0, [&x], [&mut z])]).run().unwrap();
        worker.allreduce(&mut y).name("gradient").run().unwrap();
    });
    assert_eq!((working, serving.join().unwrap()), (0, 0));
    assert_eq!((y, z), ([6.0], x));
}

#[test]
fn prepared_starts_and_their_answers_allocate_nothing() {
    let (worker, server) = pair();
    let serving = thread::spawn(move || {
        allocations(|| {
            let request =
                (0..2).fold(server.receive(), |last, _| last?.echo().and_receive(&server));
            request.unwrap().echo().run().unwrap();
        })
    });
    let mut op = worker.push_pull_many([Exchange::new(0, [[0u8]], [[0u8]])]).prepare().unwrap();
    op.run().unwrap();
    let working = allocations(|| {
        for value in [1, 2] {
            op.slice_mut::<u8>(0).unwrap()[0] = value;
            assert_eq!(op.run().unwrap()[0].rows(), [1]);
            assert_eq!(op.slice::<u8>(1).unwrap(), [value]);
        }
    });
    assert_eq!((working, serving.join().unwrap()), (0, 0));
}
