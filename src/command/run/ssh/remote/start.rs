//! Logging in to all hosts, and starting the ranks there.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use ringway_base::{os, text};
use ringway_bootstrap::{
    DURATION_FORMS, Placement, RendezvousAddress, Variables, parse_duration, parse_host,
};

use super::Remote;
use super::host::Host;
use crate::command::failure::Failure;
use crate::command::run::local::{self, Pipes, Plan};
use crate::command::run::processes::Event;
use crate::command::run::ssh::login::Image;
use crate::command::run::ssh::message::{Order, Preparation, Ready};
use crate::command::run::ssh::{Remains, master};
use crate::command::run::{self, Job, outcome};

/// sshd drops some logins when ten are under way, and all hosts may be behind one jump host. A login that takes longer
/// than this no longer counts, since its host is probably down.
const LOGINS_AT_ONCE: usize = 8;
const SLOW_LOGIN: Duration = Duration::from_secs(2);
/// Copies of the command share this host's uplink, and one that crawls looks like a login that is stuck.
const UPLOADS_AT_ONCE: usize = 24;
const TICK: Duration = Duration::from_millis(50);
const DEFAULT_DEAD_AFTER: Duration = Duration::from_secs(30);
/// A new login takes a moment, however soon the ranks give each other up.
const LEAST_DEAD_AFTER: Duration = Duration::from_secs(2);
const MAX_NAMED: usize = 16;

/// What the launcher's own variables say about the job.
struct Settings {
    dead_after: Option<Duration>,
    /// Unless it is a loopback address, which is left over from a job on one host.
    master_addr: Option<String>,
    master_port: u16,
}

impl Remote {
    /// Starts the job. It returns each rank's pipes, and notes in `remains` which hosts it has left out.
    pub fn start(
        job: &Job,
        (hosts, variables): (&[run::Host], &[(OsString, OsString)]),
        (wake, events): (&Sender<Event>, &Receiver<Event>),
        remains: &mut Remains,
    ) -> Result<(Self, Vec<Pipes>), Failure> {
        let settings = Settings::read(variables).map_err(Failure::new)?;
        os::reserve_descriptors((4 * job.place.ranks() + 6 * hosts.len()) as u64)
            .map_err(Failure::new)?;
        let mut remote = Self::log_in(job, hosts, &settings, (wake, events))?;
        remains.unreached = remote
            .hosts
            .iter()
            .filter_map(|host| Some((host.name.clone(), host.lost.clone()?)))
            .collect();
        if !remains.unreached.is_empty()
            && (!job.skips_unreached || remains.unreached.len() == hosts.len())
        {
            return Err(unreached(&remains.unreached, job));
        }
        let mut size = 0;
        for (host, wanted) in
            remote.hosts.iter_mut().zip(hosts).filter(|(host, _)| host.lost.is_none())
        {
            host.ranks = size..size + wanted.ranks;
            size = host.ranks.end;
        }
        remains.ranks = size;
        let masters = match settings.master_addr {
            _ if job.program.is_ringway => Vec::new(),
            Some(address) => vec![address; hosts.len()],
            None => remote.find_masters(events)?,
        };
        let plans = remote.plans(job, variables, masters)?;
        let (mut pipes, mut input) =
            (Vec::new(), local::redirected_input().filter(|_| !job.program.is_ringway));
        for (host, plan) in remote.hosts.iter_mut().filter(|host| !host.ranks.is_empty()).zip(plans)
        {
            for rank in host.ranks.clone() {
                pipes.push(host.pipes(rank)?);
                if job.program.is_ringway {
                    host.serve_store(rank, Arc::clone(&remains.store))?;
                }
            }
            host.session.channel.send(&Order::Start { plan, has_input: input.is_some() });
            (host.starts, host.running) = (1, host.ranks.clone().collect());
            input.take().map(|input| host.send_input(input.into())).transpose()?;
        }
        Ok((remote, pipes))
    }

    /// Returns when every host is ready or lost.
    fn log_in(
        job: &Job,
        hosts: &[run::Host],
        settings: &Settings,
        (wake, events): (&Sender<Event>, &Receiver<Event>),
    ) -> Result<Self, Failure> {
        let (image, (sender, updates)) = (Arc::new(Image::of_this_command()?), mpsc::channel());
        let (dead_after, greeting) =
            (settings.dead_after, os::random_or_fault().map_err(Failure::new)?);
        let folder =
            std::env::current_dir().unwrap_or_default().into_os_string().into_encoded_bytes();
        let mut remote = Self { hosts: Vec::new(), updates, ended: VecDeque::new() };
        for (index, wanted) in hosts.iter().enumerate() {
            let is_logging_in = |host: &&Host| {
                !host.is_logged_in && !host.is_closed && host.began_at.elapsed() < SLOW_LOGIN
            };
            let is_uploading =
                |host: &&Host| host.is_logged_in && host.ready.is_none() && host.lost.is_none();
            remote.wait_until(events, |hosts| {
                hosts.iter().filter(is_logging_in).count() < LOGINS_AT_ONCE
                    && hosts.iter().filter(is_uploading).count() < UPLOADS_AT_ONCE
            })?;
            let (sender, wake) = (sender.clone(), wake.clone());
            let notify = move |update| drop((sender.send((index, update)), wake.send(Event::Host)));
            let host = Host::new(wanted, Arc::clone(&image), dead_after, notify)?;
            host.session.channel.send(&Order::Prepare(Preparation {
                folder: folder.clone(),
                dead_after,
                is_only_host: hosts.len() == 1,
                rendezvous_port: (index == 0 && !job.program.is_ringway)
                    .then_some(settings.master_port),
                own_ports: if job.restarts > 0 { wanted.ranks } else { 0 },
                greeting,
            }));
            remote.hosts.push(host);
        }
        remote.wait_until(events, |hosts| {
            hosts.iter().all(|host| host.ready.is_some() || host.lost.is_some())
        })?;
        Ok(remote)
    }

    /// Each host's `MASTER_ADDR`. All hosts must be ready.
    fn find_masters(&mut self, events: &Receiver<Event>) -> Result<Vec<String>, Failure> {
        let Ready { addresses, rendezvous_port, .. } =
            self.hosts[0].ready.clone().expect("it is ready");
        let targets =
            Vec::from_iter(addresses.iter().map(|&ip| SocketAddr::new(ip, rendezvous_port)));
        self.hosts[0].found = Some(vec![None; targets.len()]);
        self.hosts[1..]
            .iter()
            .for_each(|host| host.session.channel.send(&Order::Find(targets.clone())));
        self.wait_until(events, |hosts| {
            hosts.iter().all(|host| host.found.is_some() || host.lost.is_some())
        })?;
        if let Some((name, why)) =
            self.hosts.iter().find_map(|host| Some((&host.name, host.lost.as_ref()?)))
        {
            return Err(Failure::new(format!("{name} is lost: {why}")));
        }
        let found =
            Vec::from_iter(self.hosts.iter().map(|host| host.found.clone().unwrap_or_default()));
        let master = |(index, choice): (usize, Option<usize>)| {
            choice.and_then(|choice| addresses.get(choice)).map(IpAddr::to_string).ok_or_else(|| {
                let tries = targets.iter().zip(found[index].iter().flatten()).map(|(target, why)| format!("\n  {target}: {why}"));
                let (name, first) = (&self.hosts[index].name, &self.hosts[0].name);
                let text = format!(
                    "{name} cannot reach {first}, which has rank 0{}\n  behind a firewall or NAT, set MASTER_ADDR and MASTER_PORT; \
                     `ringway doctor` takes the same hosts",
                    String::from_iter(tries)
                );
                Failure::new(text::printable_lines(&text, 4000))
            })
        };
        master::choose(&found).into_iter().enumerate().map(master).collect()
    }

    /// A plan for each host that has ranks.
    fn plans(
        &self,
        job: &Job,
        variables: &[(OsString, OsString)],
        masters: Vec<String>,
    ) -> Result<Vec<Plan>, Failure> {
        let hosts = Vec::from_iter(self.hosts.iter().filter_map(|host| {
            Some((host, host.ready.as_ref().filter(|_| !host.ranks.is_empty())?))
        }));
        let placement = Vec::from_iter(
            hosts.iter().map(|(host, _)| format!("{}:{}", host.name, host.ranks.len())),
        )
        .join(",");
        let own = |(_, ready): &(_, &Ready)| {
            let ip = master::nearest(
                &ready.addresses,
                masters.first().and_then(|master| master.parse().ok()),
            );
            Vec::from_iter(ready.own_ports.iter().map(|&port| SocketAddr::new(ip, port)))
        };
        let (own_addresses, token) =
            (Vec::from_iter(hosts.iter().flat_map(own)), local::new_token()?);
        let bytes = |text: &OsString| text.as_encoded_bytes().to_vec();
        let plan = |(index, (host, _)): (usize, &(&Host, _))| {
            let mut plan = Plan {
                program: job.program.clone(),
                ranks: host.ranks.clone(),
                size: hosts[hosts.len() - 1].0.ranks.end,
                host: Some(host.name.clone()),
                variables: variables
                    .iter()
                    .map(|(name, value)| (bytes(name), bytes(value)))
                    .collect(),
                own_addresses: own_addresses.clone(),
            };
            plan.set("RINGWAY_TOKEN", &token);
            // Linux refuses a variable of 128 KiB.
            plan.set(Placement::VARIABLE, if placement.len() < 100_000 { &placement } else { "" });
            if let Some(address) = masters.get(index) {
                plan.set("MASTER_ADDR", address);
                plan.set("MASTER_PORT", hosts[0].1.rendezvous_port);
            }
            plan
        };
        Ok(hosts.iter().enumerate().map(plan).collect())
    }

    /// Fails if the user interrupts.
    fn wait_until(
        &mut self,
        events: &Receiver<Event>,
        holds: impl Fn(&[Host]) -> bool,
    ) -> Result<(), Failure> {
        loop {
            self.catch_up();
            if holds(&self.hosts) {
                return Ok(());
            }
            if let Ok(Event::Signal(signal)) = events.recv_timeout(TICK) {
                return Err(outcome::of_signal(signal));
            }
        }
    }
}

impl Settings {
    /// Reads this process's variables, and `passed` in their place.
    fn read(passed: &[(OsString, OsString)]) -> Result<Self, ringway_base::Fault> {
        let text = |(name, value): &(OsString, OsString)| {
            (name.to_string_lossy().into(), value.to_string_lossy().into())
        };
        let variables = Variables::from_process().with(&Vec::from_iter(passed.iter().map(text)));
        let dead_after = variables.parse("RINGWAY_DEAD_AFTER", DURATION_FORMS, parse_duration)?;
        let master_addr = variables.parse(
            "MASTER_ADDR",
            "a host name or an IP address, with no port",
            parse_host,
        )?;
        let master_port =
            variables.parse("MASTER_PORT", "a port from 1 to 65535", |text| text.parse().ok())?;
        Ok(Self {
            dead_after: dead_after
                .unwrap_or(Some(DEFAULT_DEAD_AFTER))
                .map(|limit| limit.max(LEAST_DEAD_AFTER)),
            master_addr: master_addr.filter(|host| {
                !RendezvousAddress::Tcp { host: host.clone(), port: 1 }.is_loopback()
            }),
            master_port: master_port.unwrap_or(0),
        })
    }
}

fn unreached(hosts: &[(String, String)], job: &Job) -> Failure {
    let lines =
        hosts.iter().take(MAX_NAMED).map(|(name, why)| format!("{name} cannot be reached: {why}"));
    let more = (hosts.len() > MAX_NAMED)
        .then(|| format!("nor can {} more hosts", hosts.len() - MAX_NAMED));
    let code = if job.skips_unreached { crate::doctor::Verdict::Incomplete.exit_code() } else { 1 };
    Failure::with_code(code, Vec::from_iter(lines.chain(more)).join("\nringway: "))
}
