//! The Rust driver of the conformance suite, whose README.md gives the protocol.

mod calls;
mod collectives;
mod exchange;
mod memory;
mod store;
mod words;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use pushmesh::store::Table;
use pushmesh::{
    Among, Config, Device, Hold, Node, Pending, Registration, Request, Result, Scheduler, Server,
    Worker,
};

use calls::{Repeating, Started, maybe, timed};
use memory::{Cell, Loan};
use words::{Command, ROLES, listed};

enum Object {
    Scheduler(Scheduler),
    Worker(Worker),
    Server(Server),
    Memory(Cell),
    Request(Request),
    Registration(Registration<Loan>, Cell),
    Op(Box<dyn Started>),
    Prepared(RefCell<Box<dyn Repeating>>),
    Table(Table),
    Hold { _hold: Hold },
}

impl Object {
    fn node(&self) -> &Node {
        if let Self::Server(server) = self { server } else { self.worker() }
    }

    fn worker(&self) -> &Worker {
        if let Self::Worker(worker) = self { worker } else { panic!("that is no worker") }
    }

    fn server(&self) -> &Server {
        if let Self::Server(server) = self { server } else { panic!("that is no server") }
    }

    fn op(&self) -> &Pending<'static> {
        if let Self::Op(op) = self { op.pending() } else { panic!("that is no operation") }
    }

    fn memory(&self) -> &Cell {
        if let Self::Memory(cell) = self { cell } else { panic!("that is no memory") }
    }
}

#[derive(Default)]
struct Driver(RefCell<HashMap<String, Rc<Object>>>);

impl Driver {
    fn get(&self, name: &str) -> Rc<Object> {
        Rc::clone(self.0.borrow().get(name).expect(name))
    }

    fn on(&self, command: &Command<'_>) -> Rc<Object> {
        self.get(command.required("on"))
    }

    fn take(&self, name: &str) -> Object {
        self.0.borrow_mut().remove(name).and_then(Rc::into_inner).expect(name)
    }

    fn put(&self, name: &str, object: Object) {
        self.0.borrow_mut().insert(name.into(), Rc::new(object));
    }

    fn keep(&self, command: &Command<'_>, object: Object) {
        self.put(command.required("as"), object);
    }

    fn tensors(&self, command: &Command<'_>, key: &str) -> Result<Vec<Cell>> {
        let cell = |text: &str| match text.strip_prefix('@') {
            Some(name) => Ok(self.get(name).memory().clone()),
            None => Cell::parse(text, None),
        };
        command.items(key).map(cell).collect()
    }

    fn tensor(&self, command: &Command<'_>, key: &str) -> Result<Option<Cell>> {
        Ok(self.tensors(command, key)?.pop())
    }

    fn open(&self, command: &Command<'_>) -> Result<String> {
        let mut options = command.words.iter().filter(|(name, _)| **name != "as");
        let config = options.try_fold(Config::new(), |all, (name, value)| all.with(name, value))?;
        let object = match command.verb {
            "scheduler" => Object::Scheduler(Scheduler::open_with(&config)?),
            "worker" => Object::Worker(Worker::open_with(&config)?),
            _ => Object::Server(Server::open_with(&config)?),
        };
        let answer = if let Object::Scheduler(scheduler) = &object {
            format!("address={}", scheduler.address())
        } else {
            let node = object.node();
            let (workers, servers) = (node.num_workers(), node.num_servers());
            format!("rank={} workers={workers} servers={servers}", node.rank())
        };
        self.keep(command, object);
        Ok(answer)
    }

    fn act_on_node(&self, command: &Command<'_>) -> Result<String> {
        let on = self.on(command);
        match (command.verb, &*on) {
            ("scheduler_wait", Object::Scheduler(scheduler)) => {
                scheduler.wait_timeout(command.timeout().unwrap_or(Duration::MAX))?;
            }
            ("close", Object::Scheduler(scheduler)) => scheduler.close(),
            ("close", _) => on.node().close(),
            ("tracing", _) => on.worker().set_tracing(command.switch("enabled")),
            ("drain", _) => on.server().drain()?,
            ("server_ranks", _) => {
                return Ok(format!("ranks={}", listed(on.worker().server_ranks())));
            }
            ("server_incarnation", _) => {
                let number = on.worker().server_incarnation(command.value("rank").unwrap());
                return Ok(format!("incarnation={}", number.map_or(0, u64::from)));
            }
            ("watch_servers", _) => {
                let known = command.list("known");
                let call = on.worker().watch_servers(&known);
                return self.submit(command, call, |it| format!("ranks={}", listed(&it.ranks)));
            }
            ("transport", _) => {
                let role = command.choice("role", ROLES).unwrap();
                let name = on.node().transport(role, command.value("rank").unwrap());
                return Ok(format!("name={}", name.unwrap_or("none")));
            }
            ("barrier", _) => {
                let all =
                    [("workers", Among::Workers), ("servers", Among::Servers), ("all", Among::All)];
                let own =
                    if matches!(*on, Object::Server(_)) { Among::Servers } else { Among::Workers };
                let group = collectives::group(command, &on)?;
                let call = on.node().barrier(command.choice("scope", &all).unwrap_or(own));
                timed(command, maybe(call, group.as_ref(), |call, group| call.group(group)))
                    .run()?;
            }
            _ => {
                let device = command.choice("device", &[("cuda", Device::Cuda(0))]);
                let place = (on.node(), device.unwrap_or(Device::Cpu));
                self.keep(
                    command,
                    Object::Memory(Cell::parse(command.required("tensor"), Some(place))?),
                );
            }
        }
        Ok(String::new())
    }

    fn perform(&self, command: &Command<'_>) -> Result<String> {
        match command.verb {
            "about" => Ok(format!("version={}", pushmesh::version())),
            "scheduler" | "worker" | "server" => self.open(command),
            "scheduler_wait" | "close" | "tracing" | "transport" | "barrier" | "alloc"
            | "server_ranks" | "server_incarnation" | "watch_servers" | "drain" => {
                self.act_on_node(command)
            }
            "read" => Ok(format!("bytes={}", self.on(command).memory().read())),
            "drop" => {
                self.0.borrow_mut().remove(command.required("on"));
                Ok(String::new())
            }
            "hold_stream" => {
                self.keep(command, Object::Hold { _hold: calls::stream(command).unwrap().hold()? });
                Ok(String::new())
            }
            "push_pull" => self.push_pull(command),
            "push_pull_many" => self.push_pull_many(command),
            "receive" | "get_batch" | "respond_and_receive" => self.receive(command),
            "respond" | "echo" | "fail" => self.answer(command),
            "register_buffer" => self.register(command),
            "unregister_buffer" => self.unregister(command),
            "wait" | "await" | "done" | "cancel" | "wait_any" | "start" | "start_and_wait" => {
                self.operation(command)
            }
            "open_table" | "drop_table" | "save_tables" | "restore_tables" => self.tables(command),
            verb if verb.starts_with("table_") || verb == "set_learning_rate" => {
                self.table(command)
            }
            _ => self.collective(command),
        }
    }
}

fn main() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    let driver = Driver::default();
    for line in io::stdin().lines() {
        match driver.perform(&Command::parse(&line.unwrap())) {
            Ok(answer) => println!("{}", format!("ok {answer}").trim_end()),
            Err(error) => println!("{}", words::failure(&error)),
        }
    }
}
