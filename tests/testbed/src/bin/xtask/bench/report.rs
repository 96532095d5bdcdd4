//! The results as a Markdown table, each against its target.

use testbed::RotationCost;

use super::compare::{self, Comparison};
use super::delivery::FirstDelivery;
use super::first_pods::FirstPods;
use super::hostile;
use super::ladder::{Arrival, Arrivals, Rest, Rotation, Rung};
use super::neighbours::Neighbours;
use super::on_demand::{Pairs, RunningPods, Sparse};
use super::projects::{Projects, SOURCES};
use super::requests::ACCOUNTS;
use super::resources::{Admissions, BusiestMinute, Crowd, Timeliness};
use super::statistics::{Race, median, quantile};
use super::teams::Teams;

const HEAD: &str = "| Work | Result | Target | Verdict |\n|---|---|---|---|\n";

#[derive(Default)]
pub struct Results {
    pub delivery: Option<FirstDelivery>,
    pub rungs: Vec<Rung>,
    pub rest: Option<Rest>,
    pub arrivals: Option<Arrivals>,
    pub neighbours: Option<Neighbours>,
    pub tenants: Option<Crowd>,
    pub webhook: Option<Admissions>,
    pub mesh: Option<Crowd>,
    pub sparse: Option<Sparse>,
    pub pairs: Option<Pairs>,
    pub first_pods: Vec<FirstPods>,
    pub running_pods: Option<RunningPods>,
    pub requests: Option<RotationCost>,
    pub projects: Option<Projects>,
    pub teams: Option<Teams>,
    pub commands: Vec<super::commands::Run>,
    pub hostile: Vec<hostile::Row>,
    pub comparisons: Vec<Comparison>,
}

pub fn markdown(results: &Results, small: bool) -> String {
    let mut table = Table(String::new());
    results.rungs.iter().for_each(|rung| table.rotation(rung));
    table.cost(&results.rungs);
    results.delivery.iter().for_each(|delivery| table.delivery(delivery));
    results.arrivals.iter().for_each(|arrivals| table.arrivals(arrivals));
    results.webhook.iter().for_each(|webhook| table.webhook(webhook));
    results.rungs.iter().for_each(|rung| table.memory(rung));
    results.neighbours.iter().for_each(|neighbours| table.neighbours(neighbours));
    for crowd in results.tenants.iter().chain(&results.mesh) {
        table.crowd(crowd);
    }
    results.rest.iter().for_each(|rest| table.rest("At rest", rest));
    results.rungs.last().into_iter().for_each(|rung| table.restart(rung));
    results.sparse.iter().for_each(|sparse| table.sparse(sparse));
    results.pairs.iter().for_each(|pairs| table.pairs(pairs));
    results.first_pods.iter().for_each(|pods| table.first_pods(pods));
    results.running_pods.iter().for_each(|pods| table.running_pods(pods));
    results.requests.iter().for_each(|cost| table.requests(cost));
    results.projects.iter().for_each(|projects| table.projects(projects));
    results.teams.iter().for_each(|teams| table.teams(teams));
    for run in &results.commands {
        let result = format!("{:.1} s, {:.0} MiB", run.seconds, run.peak_mib);
        table.row(&run.work, result, "5 s, 100 MiB", run.seconds <= 5.0 && run.peak_mib <= 100.0);
    }
    let caveat = if small { "\nThe targets are meant for the full size.\n" } else { "" };
    let tables = [
        (HEAD, table.0),
        (hostile::HEAD, results.hostile.iter().map(hostile::Row::markdown).collect()),
        (compare::HEAD, results.comparisons.iter().map(Comparison::markdown).collect()),
    ];
    let tables =
        tables.iter().filter(|(_, rows)| !rows.is_empty()).map(|(head, rows)| format!("{head}{rows}\n"));
    format!("{}{}.\n{caveat}", tables.collect::<String>(), machine())
}

fn machine() -> String {
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let kib = field("/proc/meminfo", "MemTotal").and_then(|kib| kib.trim_end_matches(" kB").parse().ok());
    format!(
        "{} cores of {}, {:.0} GiB, Kubernetes {}",
        std::thread::available_parallelism().map_or(0, usize::from),
        field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into()),
        kib.unwrap_or(f64::NAN) / 1024.0 / 1024.0,
        testbed::default_kubernetes(),
    )
}

/// With commas between the thousands.
pub fn count(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", count(thousands), number % 1000),
    }
}

fn race(race: &Race) -> String {
    let ((regcred, bare), (least, most)) = (race.medians(), race.spread());
    format!("{regcred:.2} s, baseline {bare:.2} s: **{:.2}×** ({least:.2} to {most:.2})", race.ratio())
}

fn speed_up(race: &Race, other: &str) -> String {
    let ((regcred, bare), (least, most)) = (race.medians(), race.spread());
    let (median, least, most) = (race.ratio().recip(), most.recip(), least.recip());
    format!("{regcred:.2} s, {other} {bare:.2} s: **{median:.1} times faster** ({least:.1} to {most:.1})")
}

struct Table(String);

impl Table {
    fn row(&mut self, work: &str, result: String, target: &str, met: bool) {
        let verdict = if met { "met" } else { "**missed**" };
        self.0 += &format!("| {work} | {result} | {target} | {verdict} |\n");
    }

    fn row_without_target(&mut self, work: &str, result: String) {
        self.0 += &format!("| {work} | {result} | | |\n");
    }

    fn rotation(&mut self, rung: &Rung) {
        let work = format!("One rotation over {} namespaces", count(rung.namespaces));
        if rung.namespaces < 1_000 {
            return self.row_without_target(&work, race(&rung.race));
        }
        self.row(&work, race(&rung.race), "at most 1.15×", rung.race.ratio() <= 1.15);
        self.rotation_requests(&rung.rotations, rung.namespaces);
    }

    fn rotation_requests(&mut self, rotations: &[Rotation], targets: usize) {
        let most = |of: fn(&Rotation) -> usize| rotations.iter().map(of).max().unwrap_or(0);
        let (mints, copies, reads) = (most(|r| r.counts.mints), most(|r| r.copies), most(|r| r.counts.reads));
        let others = most(|r| r.counts.writes.saturating_sub(r.copies));
        self.row(
            "… its requests",
            format!("{mints} mint, {} copies written, {others} other writes, {reads} reads", count(copies)),
            "1 mint, 1 write per copy, no read",
            (mints, copies, reads) == (1, targets, 0),
        );
    }

    fn cost(&mut self, rungs: &[Rung]) {
        let [smaller @ .., largest] = rungs else { return };
        let list = |of: fn(&Rung) -> String| rungs.iter().map(of).collect::<Vec<_>>().join(" / ");
        let work = format!("CPU per write at {} namespaces", list(|rung| count(rung.namespaces)));
        let result = format!("{} µs", list(|rung| format!("{:.0}", rung.cpu_per_write() * 1e6)));
        match smaller.iter().map(Rung::cpu_per_write).reduce(f64::max) {
            Some(most) => self.row(&work, result, "does not grow", largest.cpu_per_write() <= most),
            None => self.row_without_target(&work, result),
        }
    }

    fn delivery(&mut self, FirstDelivery { namespaces, race: times, writes }: &FirstDelivery) {
        let accounts = count(namespaces * ACCOUNTS.len());
        let work =
            format!("First delivery to {} namespaces and {accounts} ServiceAccounts", count(*namespaces));
        let result = format!("{}; {} writes", race(times), count(*writes));
        self.row(&work, result, "at most 1.25×", times.ratio() <= 1.25);
    }

    fn arrivals(&mut self, Arrivals { namespaces, at_rest, in_rotation }: &Arrivals) {
        let during = format!("… during a rotation over {}", count(*namespaces));
        self.arrival_times("A new namespace has its Secret, at rest", at_rest, 50.0);
        self.arrival_times(&during, in_rotation, 250.0);
    }

    fn teams(
        &mut self,
        Teams { teams, namespaces, mints, gitlab_calls, arrivals, peak_mib, rights }: &Teams,
    ) {
        let work = format!("One issuer delivers to {teams} teams in {} namespaces", count(*namespaces));
        self.row(
            &work,
            format!("**{mints}** mints, {gitlab_calls} calls to GitLab's API"),
            "1 mint for each team",
            mints == teams,
        );
        self.arrival_times("… a team's new namespace has its Secret", arrivals, 100.0);
        self.row("… peak memory", format!("**{peak_mib:.1} MiB**"), "under 48 MiB", *peak_mib < 48.0);
        self.row(
            "… a rotation with narrow rights, against wide ones",
            race(rights),
            "at most 1.05×",
            rights.ratio() <= 1.05,
        );
    }

    fn arrival_times(&mut self, work: &str, arrivals: &[Arrival], limit: f64) {
        let millis = |of: fn(&Arrival) -> std::time::Duration, share| {
            quantile(arrivals.iter().map(|arrival| of(arrival).as_secs_f64() * 1e3), share)
        };
        let p99 = millis(|arrival| arrival.since_reply, 0.99);
        let result = format!(
            "p99 **{p99:.0} ms**, median {:.0} ms, of {}; p99 {:.0} ms with its own creation",
            millis(|arrival| arrival.since_reply, 0.5),
            arrivals.len(),
            millis(|arrival| arrival.since_request, 0.99),
        );
        self.row(work, result, &format!("p99 under {limit} ms"), p99 < limit);
    }

    fn webhook(&mut self, Admissions { resources, pods, mean, p99_below }: &Admissions) {
        self.row(
            &format!("The webhook's own time, with {} resources", count(*resources)),
            format!("p99 under **{} ms**, mean {:.0} µs, of {}", p99_below * 1e3, mean * 1e6, count(*pods)),
            "p99 under 1 ms",
            *p99_below <= 0.001,
        );
    }

    fn memory(&mut self, Rung { namespaces, peak_mib, .. }: &Rung) {
        let accounts = count(namespaces * ACCOUNTS.len());
        let work = format!("Peak memory at {} namespaces and {accounts} ServiceAccounts", count(*namespaces));
        let result = format!("**{peak_mib:.1} MiB**");
        match namespaces {
            1_000 => self.row(&work, result, "at most 30 MiB", *peak_mib <= 30.0),
            10_000 => self.row(&work, result, "at most 64 MiB", *peak_mib <= 64.0),
            _ => self.row_without_target(&work, result),
        }
    }

    fn neighbours(&mut self, Neighbours { namespaces, megabytes, pods, peak_mib }: &Neighbours) {
        let (namespaces, pods) = (count(*namespaces), count(*pods));
        let work = format!(
            "Peak memory at {namespaces} namespaces, beside {megabytes} MB of Secrets and {pods} running pods"
        );
        self.row(&work, format!("**{peak_mib:.1} MiB**"), "at most 48 MiB", *peak_mib <= 48.0);
    }

    fn crowd(&mut self, crowd: &Crowd) {
        let (timeliness, in_time) = match crowd.timeliness {
            Timeliness::LeastLifeLeft { left, rotated } => (
                format!("{} rotated; every token had **{left:.0} s** or more left", count(rotated)),
                left > 0.0,
            ),
            Timeliness::AllAtOnce(took) => (
                format!("all rotate at once in **{took:.0} s**, of the 300 s that the defaults leave"),
                took < 300.0,
            ),
        };
        self.row(
            &format!("{} resources, {} namespaces", count(crowd.resources), count(crowd.namespaces)),
            format!("{timeliness}; peak memory {:.1} MiB", crowd.peak_mib),
            "no token expires",
            in_time,
        );
        self.busiest_minute(&crowd.busiest);
        let (micros, writes) = (crowd.cpu_seconds * 1e6, crowd.writes as f64);
        let result =
            format!("{:.0} µs; {:.1} writes per copy", micros / writes, writes / crowd.copies as f64);
        self.row_without_target("… CPU per write", result);
    }

    fn busiest_minute(&mut self, BusiestMinute { all, lookups, logins }: &BusiestMinute) {
        let result =
            format!("{} calls, {} look-ups, {} log-ins", count(*all), count(*lookups), count(*logins));
        self.row_without_target("… GitLab's busiest minute", result);
    }

    fn sparse(&mut self, Sparse { namespaces, in_use, race, rotations }: &Sparse) {
        let work =
            format!("One rotation on demand; {} namespaces selected, {in_use} in use", count(*namespaces));
        self.row(&work, speed_up(race, "baseline"), "at least 50 times", race.ratio() <= 1.0 / 50.0);
        self.rotation_requests(rotations, *in_use);
    }

    fn pairs(&mut self, Pairs { resources, namespaces, race }: &Pairs) {
        let work = format!("{resources} resources on demand, {namespaces} namespaces that use two each");
        self.row(&work, speed_up(race, "eagerly"), "over 10 times", race.ratio() < 0.1);
    }

    fn first_pods(&mut self, FirstPods { role, first, later_p99_below }: &FirstPods) {
        let [p99, median] = [0.99, 0.5].map(|share| quantile(first.clone(), share) * 1e3);
        self.row(
            &format!("A namespace's first pod, through the {role}"),
            format!("p99 **{p99:.0} ms**, median {median:.0} ms, of {}", first.len()),
            "p99 under 50 ms",
            p99 < 50.0,
        );
        let result = format!("p99 under **{} ms**", later_p99_below * 1e3);
        self.row(
            "… the webhook's own time for later pods",
            result,
            "p99 under 1 ms",
            *later_p99_below <= 0.001,
        );
    }

    fn running_pods(&mut self, RunningPods { pods, rest, peak_mib }: &RunningPods) {
        let work = format!("Peak memory on demand, beside {} running pods", count(*pods));
        self.row(&work, format!("**{peak_mib:.1} MiB**"), "at most 64 MiB", *peak_mib <= 64.0);
        self.rest("… at rest", rest);
    }

    fn requests(&mut self, cost: &RotationCost) {
        let (result, most) = (format!("**{}** requests: {cost}", cost.total()), RotationCost::TARGET);
        self.row(
            "One rotation with one token and one copy",
            result,
            &format!("at most {most}"),
            cost.total() <= most,
        );
    }

    fn projects(&mut self, Projects { resources, writes, least_left, busiest, peak_mib }: &Projects) {
        let all_rotated = writes.len() == *resources;
        self.row(
            &format!("{} projects, as {resources} resources on one issuer", count(resources * SOURCES)),
            format!("{} rotated; every token had **{least_left:.0} s** or more left", writes.len()),
            "no token expires",
            all_rotated && *least_left > 0.0,
        );
        let mean = writes.iter().sum::<usize>() as f64 / writes.len() as f64;
        let most = writes.iter().copied().max().unwrap_or(0);
        let result = format!("**{mean:.2}** on average, {most} at most");
        self.row("… copy writes per resource and rotation", result, "1", all_rotated && most == 1);
        self.busiest_minute(busiest);
        self.row("… peak memory", format!("**{peak_mib:.1} MiB**"), "at most 96 MiB", *peak_mib <= 96.0);
    }

    fn rest(&mut self, work: &str, Rest { namespaces, seconds, cpu_seconds, counts }: &Rest) {
        let percent = 100.0 * cpu_seconds / seconds;
        self.row(
            &format!("{work} for {seconds:.0} s, at {} namespaces", count(*namespaces)),
            format!("**{percent:.2}%** of a core; {} writes but the Lease", counts.writes),
            "under 0.2%; no write",
            percent < 0.2 && counts.writes == 0,
        );
    }

    fn restart(&mut self, Rung { namespaces, restarts, .. }: &Rung) {
        let ready = median(restarts.iter().map(|restart| restart.ready_seconds));
        let writes: usize = restarts.iter().map(|restart| restart.counts.writes).sum();
        let mints: usize = restarts.iter().map(|restart| restart.counts.mints).sum();
        self.row(
            &format!("A restart at {} namespaces", count(*namespaces)),
            format!("ready in **{ready:.1} s**; {writes} writes but the Lease, {mints} mints"),
            "10 s; no write, no mint",
            ready <= 10.0 && writes + mints == 0,
        );
    }
}
