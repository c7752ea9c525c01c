//! Finding a ring of cables that passes through every host: a Hamiltonian cycle.

/// The search gives up after this many steps. Rings, tori and meshes take about one step for each host.
const MAX_STEPS: u32 = 100_000;

/// Each host's turn in a ring of `joined` pairs that begins at host 0.
pub(super) fn find(count: u32, joined: impl Fn(u32, u32) -> bool) -> Option<Vec<u32>> {
    let neighbours = |a| Vec::from_iter((0..count).filter(|&b| a != b && joined(a, b)));
    let neighbours = Vec::from_iter((0..count).map(neighbours));
    if neighbours.iter().any(|all| all.len() < 2) {
        return None;
    }
    let mut turns = vec![None; count as usize];
    // For each host of the path so far, and for the start, the hosts that are still to be tried after it.
    let (mut path, mut untried) = (Vec::new(), vec![vec![0]]);
    for _ in 0..MAX_STEPS {
        let Some(host) = untried.last_mut()?.pop() else {
            untried.pop();
            turns[path.pop()? as usize] = None;
            continue;
        };
        turns[host as usize] = Some(path.len() as u32);
        path.push(host);
        if path.len() == turns.len() && joined(host, 0) {
            return turns.into_iter().collect();
        }
        let free = |host: u32| {
            neighbours[host as usize].iter().filter(|&&one| turns[one as usize].is_none())
        };
        // The ring can close only while host 0 has a free neighbour.
        let mut next = Vec::from_iter(free(host).copied().filter(|_| free(0).next().is_some()));
        // By Warnsdorff's rule, the host with the fewest ways on is tried first. The way back to host 0 is one of them.
        next.sort_by_cached_key(|&one| {
            std::cmp::Reverse((free(one).count() + usize::from(joined(one, 0)), one))
        });
        untried.push(next);
    }
    None
}
