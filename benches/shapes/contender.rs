//! Who takes part on which cluster.

use std::fmt;

use clap::ValueEnum;

use crate::cluster::Shape;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Library {
    Ringway,
    Gloo,
    Mpi,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Contender {
    pub library: Library,
    /// A peer with its best setting: only the fastest interface, and for Open MPI a segmented ring.
    pub tuned: bool,
}

impl Contender {
    pub const RINGWAY: Self = Self { library: Library::Ringway, tuned: false };
    pub const GLOO: Self = Self { library: Library::Gloo, tuned: false };
    pub const ALL: [Self; 5] = [
        Self::RINGWAY,
        Self::GLOO,
        Self { library: Library::Gloo, tuned: true },
        Self { library: Library::Mpi, tuned: false },
        Self { library: Library::Mpi, tuned: true },
    ];

    /// A tuned peer runs only where its setting helps.
    pub fn runs_on(self, shape: Shape) -> bool {
        !self.tuned
            || matches!((self.library, shape), (_, Shape::Rails) | (Library::Mpi, Shape::Flat))
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.library {
            Library::Ringway => "ringway",
            Library::Gloo => "Gloo",
            Library::Mpi => "Open MPI",
        };
        write!(f, "{name}{}", if self.tuned { ", tuned" } else { "" })
    }
}
