use std::mem;
use std::task::Poll;
use std::time::Duration;

use pushmesh::ErrorKind;

use crate::support::{DEADLINE, LARGE, Task, fails, job, next, pair, refused};

#[test]
fn tensors_and_results_are_lent_only_between_starts() {
    let (worker, server) = pair();
    let mut op = worker.push_pull([vec![1u8; LARGE]], [vec![0u8; LARGE]]).prepare().unwrap();
    refused(op.wait(), "not been started");
    refused(op.tensor(2), "has 2");
    refused(op.run_with(&[usize::MAX]), "rows");
    for value in [2, 3] {
        op.slice_mut::<u8>(0).unwrap().fill(value);
        op.start().unwrap();
        assert!(op.output().is_none());
        refused(op.slice::<u8>(1), "in flight");
        refused(op.tensor_mut(0), "in flight");
        next(&server).echo().meta(&[value]).run().unwrap();
        op.wait().unwrap();
        assert_eq!(op.output().unwrap().meta(), &op.slice::<u8>(1).unwrap()[LARGE - 1..]);
    }
    op.start().unwrap();
    let ([push], [pull]) = op.into_buffers();
    assert!(push == pull && pull[0] == 3);
}

#[test]
fn a_refusal_gives_the_buffers_back() {
    let (worker, _server) = pair();
    let failed = worker.push_pull([vec![7u8]], ()).server(1).prepare().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffers.0), (ErrorKind::InvalidArgument, [vec![7]]));
}

#[test]
fn a_forgotten_start_goes_on_with_its_buffers() {
    let job = job(2, 0);
    let mut op = job.workers[0].send(vec![5u8; LARGE], 1).prepare().unwrap();
    op.start().unwrap();
    mem::forget(op);
    let mut received = vec![0u8; LARGE];
    job.workers[1].recv(&mut received, 0).run().unwrap();
    assert!(received.iter().all(|&byte| byte == 5));
}

#[test]
fn a_task_is_woken_at_the_end_of_each_start() {
    let (worker, server) = pair();
    let (mut op, task) = (worker.push_pull((), ()).prepare().unwrap(), Task::new());
    for meta in [b"a", b"b"] {
        op.start().unwrap();
        let mut waiting = Box::pin(op.wait_async());
        assert!(task.poll(&mut waiting).is_pending());
        next(&server).respond(()).meta(meta).run().unwrap();
        let reply = loop {
            task.sleep();
            if let Poll::Ready(reply) = task.poll(&mut waiting) {
                break reply.unwrap();
            }
        };
        assert_eq!(reply.meta(), meta);
    }
}

#[test]
fn and_receive_takes_options_and_consumes_its_request_whatever_happens() {
    let job = job(1, 2);
    let (worker, server) = (&job.workers[0], &job.servers[0]);
    let [named, stray, last] =
        [1, 2, 3].map(|tag| worker.push_pull((), ()).tag(tag).start().unwrap());
    let second = next(server).echo().name("first").and_receive(server.select().timeout(DEADLINE));
    named.wait().unwrap();
    refused(second.unwrap().echo().and_receive(&job.servers[1]), "request");
    fails(stray.wait(), ErrorKind::RemoteError, "");
    let none = next(server).echo().and_receive(server.select().timeout(Duration::ZERO));
    fails(none, ErrorKind::Timeout, "no request");
    last.wait().unwrap();
}
