//! Logging through `tracing`, which reaches stderr even when the program has no subscriber.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

/// One rank's log. Events go to the program's subscriber if it has one, and otherwise to stderr
/// through a filter of our own. No global state is touched.
#[derive(Clone, Debug)]
pub struct Log {
    fallback: Dispatch,
    rank: u32,
    /// What has been warned of once: a thing, and its trouble.
    warned: Arc<Mutex<Vec<Topic>>>,
}

type Topic = (&'static str, &'static str);

/// Which events reach stderr when the program has no subscriber.
#[derive(Clone, Debug)]
pub struct Filter(Targets);

impl Filter {
    /// Reads a level, or `target=level` directives separated by commas.
    pub fn parse(text: &str) -> Option<Self> {
        let text: String = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        // A lone word that is no level would count as a target, and so silence our warnings.
        let sound = |directive: &str| {
            directive.contains('=')
                || directive == "ringway"
                || (!directive.is_empty() && directive.parse::<LevelFilter>().is_ok())
        };
        text.split(',').all(sound).then(|| text.parse().ok().map(Self))?
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self(Targets::new().with_default(LevelFilter::WARN))
    }
}

macro_rules! level {
    ($(#[$doc:meta])* $level:ident) => {
        $(#[$doc])*
        pub fn $level(&self, message: impl fmt::Display) {
            self.scope(|| tracing::$level!(target: "ringway", "rank {}: {message}", self.rank));
        }
    };
}

impl Log {
    /// The log of `rank`.
    pub fn new(filter: &Filter, rank: u32) -> Self {
        let stderr = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        let subscriber = tracing_subscriber::registry().with(stderr).with(filter.0.clone());
        Self { fallback: Dispatch::new(subscriber), rank, warned: Arc::default() }
    }

    level! {
        /// Something that the user should act on.
        warn
    }
    level! {
        /// A decision that the user may want to check.
        info
    }
    level! {
        /// Detail for a bug report.
        debug
    }

    /// Warns, unless this rank has before on the same `topic`.
    pub fn warn_once(&self, topic: Topic, message: impl fmt::Display) {
        let mut warned = self.warned.lock();
        if !warned.contains(&topic) {
            warned.push(topic);
            drop(warned);
            self.warn(message);
        }
    }

    fn scope(&self, emit: impl FnOnce()) {
        if dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
            dispatcher::with_default(&self.fallback, emit);
        } else {
            emit();
        }
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn filters_take_levels_and_directives() {
        for text in ["info", "INFO", "warn, ringway=info"] {
            let filter = Filter::parse(text).unwrap().0;
            assert!(filter.would_enable("ringway", &Level::INFO), "{text}");
            assert!(!filter.would_enable("ringway", &Level::DEBUG), "{text}");
        }
        assert!(Filter::parse("verbose").is_none());
        assert!(Filter::parse("ringway=loud").is_none());
    }
}
