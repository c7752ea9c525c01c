//! Data-parallel training over [`ringway`], for any Rust framework.
//!
//! Every rank holds a *replica* of the model and trains it on its own share of each batch. Three
//! calls on a [`Replica`] keep them all alike: one broadcasts the first weights, one averages the
//! gradients, and one checks that the ranks still hold the same parameters. `ringway-candle` and
//! `ringway-burn` are built on them. Another framework implements [`Tensors`]:
//!
//! ```
//! use ringway_replica::{Cause, Float, Parameter, Replica, Tensors};
//!
//! struct Layers(Vec<Vec<f32>>);
//!
//! impl Tensors for Layers {
//!     fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
//!         let layers = self.0.iter().enumerate();
//!         Ok(layers.map(|(i, v)| Parameter::float(format!("layer{i}"), [v.len()], Float::F32)).collect())
//!     }
//!
//!     fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
//!         bytes.copy_from_slice(bytemuck::cast_slice(&self.0[index]));
//!         Ok(())
//!     }
//!
//!     fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
//!         bytemuck::cast_slice_mut(&mut self.0[index]).copy_from_slice(bytes);
//!         Ok(())
//!     }
//! }
//!
//! let mut weights = Layers(vec![vec![0.5; 100], vec![0.0; 10]]);
//! let mut gradients = Layers(vec![vec![0.1; 100], vec![0.2; 10]]);
//!
//! let replica = Replica::from_env()?;
//! replica.broadcast(&mut weights)?;
//! replica.average_gradients(&mut gradients)?; // before each step of the optimiser
//! replica.check(&mut weights)?;
//! # Ok::<(), ringway_replica::Error>(())
//! ```

mod agreement;
mod buckets;
mod error;
mod layout;
mod parameter;
mod replica;
mod tensors;
mod text;
mod transfer;

pub use error::{Error, ErrorKind, Result};
pub use parameter::{Float, Parameter};
pub use replica::Replica;
pub use ringway;
pub use tensors::{Cause, Tensors};
