//! [`Replica`], with its broadcast, its averaging of gradients and its check.

use candle_core::backprop::GradStore;
use candle_nn::VarMap;

use crate::ringway::Group;
use crate::variables::{Gradients, Weights};
use crate::{Error, Result};

/// This rank's part in data-parallel training.
///
/// All ranks make the same calls in the same order, on variables of the same names, shapes and types.
/// If they do not, each gets an error that says who differs, and in what. One `Replica` may serve
/// several models. A variable that is in the map under several names counts once, under the first.
#[derive(Clone, Debug)]
pub struct Replica(ringway_replica::Replica);

impl Replica {
    /// Joins the job that launched this process, as [`Group::from_env`] does. With no launcher it is
    /// a group of one, in which the calls change nothing.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Group::from_env()?))
    }

    /// Trains with the other ranks of `group`.
    pub fn new(group: Group) -> Self {
        Self(ringway_replica::Replica::new(group))
    }

    /// Sets the most that one collective carries, 4 MiB by default. All ranks must set the same.
    #[must_use]
    pub fn with_bucket_bytes(self, bytes: usize) -> Self {
        Self(self.0.with_bucket_bytes(bytes))
    }

    /// The group, for any other collective.
    pub fn group(&self) -> &Group {
        self.0.group()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// Gives every variable the values that it has on rank 0, in place, so that the layers and
    /// optimisers that hold it see them. Call it once the model has been built or loaded.
    pub fn broadcast(&self, vars: &VarMap) -> Result<()> {
        self.0.broadcast(&mut Weights::of(vars)).map_err(Error::of_replica)
    }

    /// Replaces the gradient of every variable with its average over the ranks. Call it between
    /// `backward` and the optimiser's `step`, and before any clipping.
    ///
    /// A rank that lacks a gradient counts as zeros, and is given the average too. A variable that has
    /// none on any rank stays without, so that the optimiser passes it over as it would in one process.
    pub fn average_gradients(&self, vars: &VarMap, gradients: &mut GradStore) -> Result<()> {
        self.0.average_gradients(&mut Gradients::of(vars, gradients)).map_err(Error::of_replica)
    }

    /// Checks that all ranks hold the same variables, bit for bit. If they do not, every rank gets an
    /// error of the kind [`Values`](crate::ErrorKind::Values) that names the variable and the ranks.
    ///
    /// Each rank keeps its own running statistics, so values are not compared where the last part of
    /// the name begins with `running_`, as in batch norm.
    pub fn check(&self, vars: &VarMap) -> Result<()> {
        self.0.check(&mut Weights::of(vars)).map_err(Error::of_replica)
    }
}
