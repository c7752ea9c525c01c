//! What a profiler sees. A subscriber belongs to a whole process, so each rank is one.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Mutex;
use std::time::Instant;

use ringway::{Group, Op, OutOfPlace, Result};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

use crate::common::job::Job;
use crate::common::{MIB, assert_mentions, wait_until};

#[derive(Debug, Default)]
struct Seen {
    name: &'static str,
    fields: BTreeMap<&'static str, String>,
    entered: bool,
}

static CLOSED: Mutex<Vec<Seen>> = Mutex::new(Vec::new());

struct Recorder;

impl Visit for Seen {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.fields.insert(field.name(), format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let about = attributes.metadata();
        assert_eq!((about.target(), *about.level()), ("ringway", Level::DEBUG));
        let mut seen = Seen { name: about.name(), ..Seen::default() };
        attributes.record(&mut seen);
        context.span(id).unwrap().extensions_mut().insert(seen);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        values.record(context.span(id).unwrap().extensions_mut().get_mut::<Seen>().unwrap());
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        context.span(id).unwrap().extensions_mut().get_mut::<Seen>().unwrap().entered = true;
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let seen = context.span(&id).unwrap().extensions_mut().remove::<Seen>();
        CLOSED.lock().unwrap().extend(seen);
    }
}

impl Seen {
    /// All but the times.
    fn summary(&self) -> String {
        let fields = self.fields.iter().filter(|(name, _)| !name.ends_with("_us"));
        fields.fold(self.name.into(), |text, (name, value)| format!("{text} {name}={value}"))
    }

    fn times(&self) -> [f64; 3] {
        ["waiting_us", "moving_us", "reducing_us"].map(|name| self.fields[name].parse().unwrap())
    }
}

fn record() {
    tracing::subscriber::set_global_default(Registry::default().with(Recorder)).unwrap();
}

/// A started operation's span may close on another thread, just after its handle has woken.
fn the_span() -> Seen {
    wait_until("a span closes", || !CLOSED.lock().unwrap().is_empty());
    let [seen] = std::mem::take(&mut *CLOSED.lock().unwrap()).try_into().unwrap();
    seen
}

#[test]
fn each_blocking_call_is_an_entered_span_with_its_name_and_fields() {
    type Call = fn(&Group) -> Result<()>;
    const CALLS: [(&str, usize, Call); 9] = [
        ("barrier", 0, |g| g.barrier()),
        ("all_reduce", 24, |g| g.all_reduce(&mut [0u32; 6], Op::Sum)),
        ("broadcast", 24, |g| g.broadcast(&mut [0u32; 6], 0)),
        ("reduce", 24, |g| g.reduce(&mut [0u32; 6], Op::Sum, 0)),
        ("all_gather", 12, |g| g.all_gather(&mut [0u32; 6])),
        ("reduce_scatter", 12, |g| g.reduce_scatter(&mut [0u32; 6], Op::Sum)),
        ("all_to_all", 12, |g| g.all_to_all(&mut [0u32; 6])),
        ("gather", 12, |g| g.gather(&mut OutOfPlace([0u32; 3], [0; 6]), 0)),
        ("scatter", 12, |g| g.scatter(&mut OutOfPlace([0u32; 6], [0; 3]), 0)),
    ];
    Job::new(2).run(|world| {
        record();
        let rank = world.rank();
        for (number, (name, bytes, call)) in (1..).zip(CALLS) {
            call(&world)?;
            let seen = the_span();
            assert_eq!(seen.summary(), format!("{name} bytes={bytes} number={number} rank={rank}"));
            assert!(seen.entered, "{seen:?}");
        }
        match rank {
            0 => world.send(&[0u16; 5], 1, 77)?,
            _ => world.recv(&mut [0u16; 5], 0, 77)?,
        }
        let name = ["send", "recv"][rank];
        assert_eq!(the_span().summary(), format!("{name} bytes=10 rank={rank} tag=77"));
        world.barrier()
    });
}

#[test]
fn the_times_of_a_span_divide_its_call_whether_blocking_or_started() {
    Job::new(2).run(|world| {
        record();
        for started in [false, true] {
            let (mut values, began) = (vec![1f32; MIB], Instant::now());
            match started {
                true => drop(world.start().all_reduce(values, Op::Sum).wait()?),
                false => world.all_reduce(&mut values, Op::Sum)?,
            }
            let seen = the_span();
            let [waiting, moving, reducing] = seen.times();
            assert_eq!((seen.name, seen.entered), ("all_reduce", !started));
            assert!(moving > 0.0 && reducing > 0.0, "{seen:?}");
            assert!(waiting + moving + reducing <= began.elapsed().as_secs_f64() * 1e6, "{seen:?}");
        }
        world.broadcast(&mut vec![0u8; MIB], 0)?;
        assert_eq!(the_span().times()[2], 0.0);
        world.close()
    });
}

#[test]
fn the_span_of_a_failed_call_has_the_first_line_of_its_error() {
    Job::new(2).run(|world| {
        record();
        world.all_reduce(&mut vec![0u8; 1 + world.rank()], Op::Sum).unwrap_err();
        let error = &the_span().fields["error"];
        assert_mentions(error, &["the ranks differ in the buffer length of call #1"]);
        assert!(!error.contains("called"), "{error}");
        Ok(())
    });
}
