//! The parts that need no device: the choice of a route, and the rules of credit.

mod credit;
mod routes;
