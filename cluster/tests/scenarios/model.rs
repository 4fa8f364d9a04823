//! Nodes with no stores and no network, which do as the state machines say and write down what they do.
//!
//! After each effect, no two nodes that can reach each other may take writes.

use std::collections::BTreeMap;

use twinlog_cluster::{
    Answer, BackupEffect, Effect, Ends, Fork, HookKind, Incomplete, Intent, Links, Phase,
    PrimaryEffect, Report, Request, Role, RoleEffect, Routine, Running, Runtime, Stop, View,
    answer, conclude_rejoin, on_reports, perform_all, reconcile,
};
use twinlog_journal::Timestamp;
use twinlog_problems::{Exit, Failure, StoreCondition};

pub(crate) struct Node {
    pub(crate) role: Role,
    pub(crate) is_up: bool,
    pub(crate) is_cut_off: bool,
    pub(crate) takes_writes: bool,
    pub(crate) runs_application: bool,
    pub(crate) stores: StoreCondition,
    pub(crate) is_incomplete: bool,
    /// An effect whose line begins with this fails, once.
    pub(crate) fails_at: Option<String>,
    intent: Intent,
    running: Option<Running>,
}

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) nodes: BTreeMap<String, Node>,
    pub(crate) hooks: Vec<HookKind>,
    pub(crate) log: Vec<String>,
    /// Counts the effects of all nodes. It is also their clock.
    pub(crate) effects: i64,
    /// That node loses its power just before the effect with that number.
    pub(crate) power_cut: Option<(i64, String)>,
    boots: u32,
}

/// One machine's run on one node.
struct On<'a> {
    cluster: &'a mut Cluster,
    name: String,
    asked: Option<Result<Answer, Failure>>,
}

impl Cluster {
    /// The first is the primary.
    pub(crate) fn start(&mut self, names: &[&str]) {
        for &name in names {
            let node = Node {
                role: Role::first(name, names[0], "0", &[]),
                is_up: true,
                is_cut_off: false,
                takes_writes: false,
                runs_application: name == names[0],
                stores: StoreCondition::Working,
                is_incomplete: false,
                fails_at: None,
                intent: Intent::None,
                running: None,
            };
            self.nodes.insert(name.into(), node);
        }
        self.settle();
        self.log.clear();
    }

    pub(crate) fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).expect("a node of that name")
    }

    fn on(&mut self, name: &str) -> On<'_> {
        On {
            cluster: self,
            name: name.into(),
            asked: None,
        }
    }

    fn reaches(&self, one: &str, other: &str) -> bool {
        let is_there =
            |name: &str| self.nodes[name].is_up && (one == other || !self.nodes[name].is_cut_off);
        is_there(one) && is_there(other)
    }

    pub(crate) fn request(&mut self, name: &str, request: Request) -> Result<Answer, Failure> {
        let answered = answer(&mut self.on(name), request);
        self.node(name).intent = Intent::None;
        answered
    }

    pub(crate) fn power_off(&mut self, name: &str) {
        let node = self.node(name);
        node.is_up = false;
        node.takes_writes = false;
        node.runs_application = false;
        node.running = None;
    }

    pub(crate) fn boot(&mut self, name: &str) {
        self.boots += 1;
        let boot = self.boots.to_string();
        let node = self.node(name);
        node.role = node.role.clone().restarted(&boot);
        node.is_up = true;
        self.watch(name);
    }

    /// One round of what a daemon does unasked.
    fn watch(&mut self, name: &str) {
        let on = &mut self.on(name);
        let reports = on.reports();
        let _ = perform_all(on, on_reports(&on.view(), &reports));
        let _ = perform_all(
            on,
            vec![
                Effect::Reconcile,
                Effect::Call(Routine::MakeWay),
                Effect::Call(Routine::StartApplication),
            ],
        );
    }

    /// Lets time pass, until news has got to every node.
    pub(crate) fn settle(&mut self) {
        let names: Vec<_> = self.nodes.keys().cloned().collect();
        for name in names.iter().cycle().take(3 * names.len()) {
            self.watch(name);
        }
    }
}

pub(crate) fn describe(role: &Role) -> String {
    let phase = format!("{:?}", role.phase);
    let phase = phase
        .split(" {")
        .next()
        .unwrap()
        .replace("(None)", "")
        .replace("(Some(", ", ")
        .replace("))", "");
    let owed = role
        .starts_after
        .as_ref()
        .map_or("", |_| ", owing the start hook");
    let owed = if matches!(role.stop, Stop::Owed { .. }) {
        &format!("{owed}, owing the stop hook")
    } else {
        owed
    };
    let offered = role.offered.as_ref().map_or("", |_| ", offered the next");
    format!(
        "{phase} in epoch {} of {}{owed}{offered}",
        role.epoch.number.0, role.epoch.primary
    )
}

fn unreachable() -> Failure {
    Failure::new(Exit::Unreachable, "it cannot be reached")
}

impl On<'_> {
    fn node(&mut self) -> &mut Node {
        self.cluster.node(&self.name)
    }

    fn reports(&self) -> Vec<Report> {
        let others = self.cluster.nodes.iter();
        let reached = others
            .filter(|(name, _)| **name != self.name && self.cluster.reaches(&self.name, name));
        reached
            .map(|(_, node)| Report {
                is_serving: node.takes_writes,
                ..node.role.report(false, node.intent)
            })
            .collect()
    }

    fn ask(&mut self, node: &str, request: Request) -> Result<Answer, Failure> {
        if !self.cluster.reaches(&self.name, node) {
            return Err(unreachable().because(node));
        }
        self.cluster
            .request(node, request)
            .map_err(|failure| failure.because(node))
    }

    /// `None` for an effect that is not worth a line.
    fn line(&mut self, effect: &Effect) -> Option<String> {
        Some(match effect {
            Effect::Record(role) => format!("records {}", describe(role)),
            Effect::RunHook(hook) => format!("runs the {} hook", hook.kind.name()),
            Effect::Primary(PrimaryEffect::Fence) if self.node().takes_writes => {
                "fences itself".into()
            }
            Effect::Primary(PrimaryEffect::Unfence) if !self.node().takes_writes => {
                "takes writes".into()
            }
            Effect::Role(RoleEffect::Begin {
                is_fenced: false, ..
            }) => "starts capture, and takes writes".into(),
            Effect::Primary(PrimaryEffect::Offer(_)) => "seals its journal".into(),
            Effect::Role(RoleEffect::Promote { .. }) => "promotes its stores".into(),
            Effect::Role(RoleEffect::Demote) => "demotes its stores".into(),
            Effect::Role(RoleEffect::Rejoin { .. }) => "saves its own changes".into(),
            Effect::Backup(BackupEffect::ApplyAll { .. }) => {
                "applies all that any backup has".into()
            }
            Effect::Backup(BackupEffect::SetCutOff(true)) => "stops receiving".into(),
            Effect::Backup(BackupEffect::SetCutOff(false)) => "receives again".into(),
            _ => return None,
        })
    }

    fn act(&mut self, effect: Effect) -> Result<Answer, Failure> {
        let ends = Ends::new();
        match effect {
            Effect::Record(role) | Effect::Assume(role) => self.node().role = role,
            Effect::Reconcile => perform_all(self, reconcile(&self.view()))?,
            Effect::Declare(intent) => self.node().intent = intent,
            Effect::Poll => return Ok(Answer::Reports(self.reports())),
            Effect::Ask(node, request) => return self.ask(&node, request),
            Effect::AskInBackground(node, request) => self.asked = Some(self.ask(&node, request)),
            Effect::AwaitAnswer => return self.asked.take().expect("a question"),
            Effect::RunHook(hook) => match hook.kind {
                HookKind::Stop => self.node().runs_application = false,
                HookKind::Start => self.node().runs_application = true,
                HookKind::Fence => self.cluster.power_off(&hook.old_primary),
            },
            Effect::FindFork => {
                let own_entries = if self.node().role.phase == Phase::Deposed {
                    3
                } else {
                    0
                };
                return Ok(Answer::Fork(Fork {
                    shared: ends,
                    own_entries,
                    folder: "today".into(),
                }));
            }
            Effect::Role(RoleEffect::End) => {
                self.node().running = None;
                self.node().takes_writes = false;
            }
            Effect::Role(RoleEffect::Begin { is_fenced, .. }) => {
                let node = self.node();
                node.takes_writes = !is_fenced;
                let epoch = node.role.epoch.clone();
                node.running = Some(Running {
                    epoch,
                    is_sealed: false,
                    is_serving: false,
                    loss_seconds: Some(1.5),
                    is_consistent: true,
                    links: Links::None,
                });
            }
            Effect::Primary(PrimaryEffect::Fence) => self.node().takes_writes = false,
            Effect::Primary(PrimaryEffect::Unfence) => self.node().takes_writes = true,
            Effect::Primary(PrimaryEffect::InspectStores) => {
                return Ok(Answer::Stores(self.node().stores));
            }
            Effect::Primary(PrimaryEffect::ReadEnds) => return Ok(Answer::Ends(ends)),
            Effect::Primary(PrimaryEffect::CheckStores) => {
                return Ok(Answer::LeftBehind(Vec::new()));
            }
            Effect::Primary(PrimaryEffect::CatchUp(candidate)) => {
                let is_fenced = !self.node().takes_writes;
                return self.ask(&candidate, Request::CatchUp { ends, is_fenced });
            }
            Effect::Primary(PrimaryEffect::Offer(next)) => {
                self.node().running.as_mut().expect("a primary").is_sealed = true;
                return self.ask(&next.primary.clone(), Request::Offer { ends, next });
            }
            Effect::Backup(BackupEffect::FindIncomplete | BackupEffect::ApplyAll { .. }) => {
                let held = self
                    .node()
                    .is_incomplete
                    .then(|| Incomplete::of_group("shop", "it is held".into()));
                return Ok(Answer::Incomplete(held.into_iter().collect()));
            }
            Effect::Backup(BackupEffect::AwaitRejoin) => {
                perform_all(self, conclude_rejoin(&self.view()))?
            }
            _ => {}
        }
        Ok(Answer::Done)
    }
}

impl Runtime for On<'_> {
    fn view(&self) -> View {
        let Cluster {
            nodes,
            hooks,
            effects,
            ..
        } = &*self.cluster;
        let node = &nodes[&self.name];
        let mut running = node.running.clone();
        running
            .iter_mut()
            .for_each(|it| it.is_serving = node.takes_writes);
        if let Some(running) = &mut running
            && self.cluster.reaches(&self.name, &running.epoch.primary)
        {
            running.links = Links::All;
        }
        View {
            role: node.role.clone(),
            is_blank: false,
            is_in_doubt: false,
            fence_on_promotion: None,
            running,
            now: Timestamp(*effects),
            partners: nodes
                .keys()
                .filter(|name| **name != self.name)
                .cloned()
                .collect(),
            groups: vec!["shop".into()],
            unfit_nodes: BTreeMap::new(),
            hooks: hooks.clone(),
            saved_directory: "saved".into(),
        }
    }

    fn perform(&mut self, effect: &Effect) -> Result<Answer, Failure> {
        self.cluster.effects += 1;
        let now = self.cluster.effects;
        if let Some((_, victim)) = self.cluster.power_cut.take_if(|(at, _)| *at == now) {
            self.cluster.power_off(&victim);
        }
        if !self.node().is_up {
            return Err(unreachable());
        }
        if let Some(line) = self.line(effect) {
            let fails = self
                .node()
                .fails_at
                .take_if(|start| line.starts_with(&**start))
                .is_some();
            let verdict = if fails { ", which fails" } else { "" };
            self.cluster
                .log
                .push(format!("{} {line}{verdict}", self.name));
            if fails {
                return Err(Failure::failed("that has failed"));
            }
        }
        let answered = self.act(effect.clone());
        let nodes = self.cluster.nodes.values();
        let writers = nodes.filter(|node| node.takes_writes && !node.is_cut_off);
        assert!(
            writers.count() <= 1,
            "split brain:\n{}",
            self.cluster.log.join("\n")
        );
        answered
    }
}
