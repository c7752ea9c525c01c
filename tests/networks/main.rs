//! Jobs on clusters of every shape, and all that can go wrong as they start.

#[path = "../common/mod.rs"]
mod common;
#[path = "../lab/mod.rs"]
mod lab;

mod addresses;
mod checks;
mod choice;
mod elastic;
mod encryption;
mod harness;
mod healing;
mod hierarchy;
mod ifname;
mod late;
mod layout;
mod leaks;
mod meeting;
mod middleboxes;
mod names;
mod outages;
mod partitions;
mod ports;
mod pytorch;
mod rails;
mod reach;
mod relays;
mod routes;
mod starting;
mod strangers;
