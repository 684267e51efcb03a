use pushmesh::{Exchange, Failed, Reply, Request, Result, Selection};

use crate::calls::{Contents, maybe};
use crate::memory::{layout, lend_all, spelled};
use crate::words::{Command, hex, listed};
use crate::{Driver, Object};

fn contents(request: &Request) -> String {
    format!(
        "worker={} tag={} priority={} allow_short={} meta={} push={} push_keys={} pull={} pull_keys={}",
        request.worker(),
        request.tag(),
        request.priority(),
        u8::from(request.allows_short()),
        hex(request.meta()),
        listed(request.tensors().map(spelled)),
        listed(request.keys()),
        listed(request.pulls().map(|pull| layout(pull.dtype, pull.shape))),
        listed(request.pulls().map(|pull| pull.key)),
    )
}

impl Driver {
    pub fn push_pull(&self, command: &Command<'_>) -> Result<String> {
        let (push, pull) = (self.tensors(command, "push")?, self.tensors(command, "pull")?);
        let (push_keys, pull_keys) = (command.list("push_keys"), command.list("pull_keys"));
        let (on, meta) = (self.on(command), command.bytes("meta"));
        let call = on.worker().push_pull(lend_all(&push), lend_all(&pull));
        let call = call.meta(&meta).push_keys(&push_keys).pull_keys(&pull_keys);
        let call = maybe(call, command.value("server"), |call, rank| call.server(rank));
        let call = if command.switch("allow_short") { call.allow_short() } else { call };
        let pulls = push.len()..push.len() + pull.len();
        self.submit_or_prepare(command, call, [push, pull].concat(), move |reply, contents| {
            let (pull, rows) = (listed(pulls.clone().map(contents)), listed(reply.rows()));
            let trace = listed(reply.trace().into_iter().flat_map(|trace| trace.timestamps));
            format!("pull={pull} rows={rows} meta={} trace={trace}", hex(reply.meta()))
        })
    }

    pub fn push_pull_many(&self, command: &Command<'_>) -> Result<String> {
        let (mut exchanges, mut cells, mut pulls) = (Vec::new(), Vec::new(), Vec::new());
        for server in command.list("servers") {
            let (push, pull) = (self.tensors(command, "push")?, self.tensors(command, "pull")?);
            let mut exchange = Exchange::new(server, lend_all(&push), lend_all(&pull));
            exchange.meta = command.bytes("meta");
            exchanges.push(exchange);
            cells.extend(push);
            pulls.extend(cells.len()..cells.len() + pull.len());
            cells.extend(pull);
        }
        let answer = move |replies: &Vec<Reply>, contents: Contents<'_>| {
            let meta = listed(replies.iter().map(|reply| hex(reply.meta())));
            format!("pull={} meta={meta}", listed(pulls.iter().copied().map(contents)))
        };
        let on = self.on(command);
        let call = on.worker().push_pull_many(exchanges);
        if command.switch("prepare") {
            return self.prepare(command, call, answer);
        }
        self.submit(command, call, move |all| {
            answer(&all.collect(), &|index| cells[index].report())
        })
    }

    fn respond_and_receive(&self, command: &Command<'_>, from: Selection<'_>) -> Result<Request> {
        let request = self.take_request(command.required("request"));
        if command.switch("echo") {
            let meta = request.meta().to_vec();
            return request.echo().meta(&meta).and_receive(from);
        }
        let tensors = lend_all(&self.tensors(command, "tensors")?);
        request.respond(tensors).meta(&command.bytes("meta")).and_receive(from)
    }

    fn take_request(&self, name: &str) -> Request {
        if let Object::Request(request) = self.take(name) { request } else { panic!("no request") }
    }

    pub fn receive(&self, command: &Command<'_>) -> Result<String> {
        let on = self.on(command);
        let selection = maybe(on.server().select(), command.value("tag"), Selection::tag);
        let selection = maybe(selection, command.value("min_workers"), Selection::min_workers);
        let selection = maybe(selection, command.timeout(), Selection::timeout);
        let (answer, requests) = if command.verb != "get_batch" {
            let request = match command.verb {
                "receive" => selection.receive()?,
                _ => self.respond_and_receive(command, selection)?,
            };
            (contents(&request), vec![request])
        } else {
            let batch = selection.get_batch()?;
            (format!("workers={}", listed(batch.iter().map(Request::worker))), batch)
        };
        for (name, request) in command.items("as").zip(requests) {
            self.put(name, Object::Request(request));
        }
        Ok(answer)
    }

    pub fn answer(&self, command: &Command<'_>) -> Result<String> {
        let request = self.take_request(command.required("on"));
        match command.verb {
            "fail" => request.fail(command.string("message"))?,
            "echo" => {
                let meta = request.meta().to_vec();
                request.echo().meta(&meta).run()?;
            }
            _ => {
                let tensors = lend_all(&self.tensors(command, "tensors")?);
                request.respond(tensors).meta(&command.bytes("meta")).run()?;
            }
        }
        Ok(String::new())
    }

    pub fn register(&self, command: &Command<'_>) -> Result<String> {
        let cell = self.tensor(command, "tensor")?.unwrap();
        let slots = command.list("workers").into_iter().zip(command.list("keys"));
        let registration = self.on(command).server().register_buffer(cell.lend(), slots)?;
        self.keep(command, Object::Registration(registration, cell));
        Ok(String::new())
    }

    pub fn unregister(&self, command: &Command<'_>) -> Result<String> {
        let name = command.required("buffer");
        let Object::Registration(registration, cell) = self.take(name) else { panic!("no buffer") };
        if let Err(Failed { error, buffers }) = registration.unregister() {
            self.put(name, Object::Registration(buffers, cell));
            return Err(error);
        }
        Ok(format!("bytes={}", cell.report()))
    }
}
