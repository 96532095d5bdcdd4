//! What to do in one namespace. Pure, except that it yields to other tasks, since a tenant decides how many objects
//! there are.
//!
//! Changes come in the sequence that keeps pods pulling: Secrets are made before ServiceAccounts name them,
//! and go only after those have stopped. A withdrawal of consent waits for nothing.

mod accounts;
mod limits;
mod shared;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;
use tokio::{task::coop::consume_budget, time::Instant};

use super::{
    change::{Change, Operation},
    outcome::SpecOutcome,
    secret::DesiredSecret,
    spec::{DeliverySpec, Intent},
    state::{LiveSecret, NamespaceState},
};
use crate::{
    api::{Failure, Reason, ResourceKey},
    controller::channels::ObjectProblem,
    rules::{
        account_edit::Leftover,
        credential::CachedCredential,
        objects::{CachedAccount, CachedNamespace},
        ownership::{OwnershipCheck, ReservedNames, is_own_source},
        retention::{Parting, restore_wait},
        rights::Rights,
        secret::CachedSecret,
        targeting::Reach,
    },
    util::hash::digest,
};

/// A plan names at most this many unknown owners. A later plan names the rest, once these are dealt with.
const MOST_ORPHANS: usize = 16;

/// What is known of one namespace.
pub struct NamespaceView<'a> {
    pub namespace: &'a str,
    /// The specs that reach it or may have a Secret in it, the oldest resource first.
    pub specs: &'a [(Arc<DeliverySpec>, Reach)],
    /// Managed Secrets, and others that were read live.
    pub secrets: BTreeMap<Arc<str>, Arc<CachedSecret>>,
    pub accounts: Vec<(Arc<str>, Arc<CachedAccount>)>,
    pub around: &'a Surroundings,
}

/// The part of a view that delivery never changes, and so is worked out once for a sync.
pub struct Surroundings {
    pub cached: Arc<CachedNamespace>,
    pub operator_namespace: Arc<str>,
    pub has_runner: bool,
    pub has_webhook: bool,
    /// Of the resources whose Secret is made for pods, those that a pod here needs now.
    pub needed: BTreeSet<ResourceKey>,
    pub clock: Timestamp,
    /// The Secrets here that resources read from.
    pub sources: BTreeSet<String>,
    /// The names that no copy may have. Only the operator's namespace has any.
    pub reserved: Option<ReservedNames>,
    /// Set if they are narrow here.
    pub narrow_rights: Option<Rights>,
}

impl Surroundings {
    /// See [`DeliverySpec::serves_only_existing`].
    pub fn serves_only_existing(&self, namespace: &str, spec: &DeliverySpec) -> bool {
        spec.serves_only_existing(namespace, &self.cached, self.has_runner)
    }

    fn reserves(&self, name: &str) -> bool {
        self.reserved.as_ref().is_some_and(|reserved| reserved.contains(name))
    }
}

#[derive(Default)]
pub struct NamespacePlan<'a> {
    pub changes: Vec<Change<'a>>,
    /// By the index of the spec.
    pub outcomes: Vec<SpecOutcome>,
    /// The owners of Secrets for which there is no spec.
    pub orphans: BTreeSet<ResourceKey>,
    /// When the namespace needs another sync, although no change waits.
    pub wake_at: Option<Instant>,
    /// The new value of [`NamespaceState::genuine_copies`].
    pub genuine_copies: HashSet<u64>,
}

struct PlanBuilder<'a, 's> {
    view: &'s NamespaceView<'a>,
    state: &'s NamespaceState,
    now: Instant,
    plan: NamespacePlan<'a>,
    /// The Secrets that some spec asks for by name, with the index of the one that gets it.
    claims: BTreeMap<&'a str, usize>,
    /// What accounts do with each name that is not wanted on their lists. The default is [`Leftover::Remove`].
    leftovers: BTreeMap<Arc<str>, Leftover>,
    /// The index of the spec behind each managed Secret.
    owners: BTreeMap<Arc<str>, usize>,
    /// The specs that reach a protected namespace only through a copy, and whose copy may be forged.
    unproven: HashSet<usize>,
    /// The owners of Secrets for which there is no spec, whether or not a restore may yet bring them.
    unknown: BTreeSet<ResourceKey>,
    withdrawals: Vec<Change<'a>>,
    releases: Vec<Change<'a>>,
}

pub async fn plan<'a>(view: &NamespaceView<'a>, state: &NamespaceState, now: Instant) -> NamespacePlan<'a> {
    let plan =
        NamespacePlan { outcomes: vec![SpecOutcome::default(); view.specs.len()], ..Default::default() };
    let (claims, leftovers, owners, unproven, unknown, withdrawals, releases) = Default::default();
    let mut builder = PlanBuilder {
        view,
        state,
        now,
        plan,
        claims,
        leftovers,
        owners,
        unproven,
        unknown,
        withdrawals,
        releases,
    };
    for (index, (spec, reach)) in view.specs.iter().enumerate() {
        let Some(credential) = spec.credential() else { continue };
        if *reach != Reach::Outside {
            builder.plan.outcomes[index].obstacle = builder.refusal(&spec.key, credential);
        }
        let secret = || ResourceKey::new(view.namespace, credential.resource.secret_name());
        if let Some(Err(failure)) = view.around.narrow_rights.as_ref().map(|it| it.check_write(&secret())) {
            // A copy from before the rights were narrowed cannot be seen, and pods may still pull with it.
            builder.leftovers.insert(secret().name, Leftover::Keep);
            builder.plan.outcomes[index].obstacle =
                Some(ObjectProblem { object: format!("Secret {}", secret()), failure });
        } else if *reach != Reach::Target {
            builder.look_for_retained(index, credential);
        } else if builder.passes_protection(index, credential) {
            builder.serve(index, spec, credential);
        }
    }
    let served = builder.plan.changes.len();
    let indices: BTreeMap<&ResourceKey, usize> =
        view.specs.iter().map(|(spec, _)| &spec.key).zip(0..).collect();
    for (name, copy) in &view.secrets {
        consume_budget().await;
        if let Some(owner) = &copy.owner {
            match indices.get(owner) {
                Some(&index) => builder.review(index, name, copy),
                None => builder.note_orphan(owner, name, copy),
            }
        }
    }
    // Renew copies under former names before those under present names. A new leader takes a former copy for genuine
    // if it holds the same credential as the present one, or a newer one that the leader knows.
    builder.plan.changes.rotate_left(served);
    builder.plan.changes.splice(0..0, std::mem::take(&mut builder.withdrawals));
    builder.interleave_tenants();

    let disowned = builder.plan_accounts().await;
    // A retained Secret is unmarked only after its name is disowned, since its marks are what asks for that.
    let may_go = |change: &Change| {
        let stays = matches!(change.operation, Operation::Release { parting, .. } if parting.stays());
        !(stays && disowned.contains(&*change.name))
    };
    builder.plan.changes.extend(builder.releases.into_iter().filter(may_go));
    builder.plan
}

impl<'a> PlanBuilder<'a, '_> {
    /// Brings the Secret that a spec names into being.
    fn serve(&mut self, index: usize, spec: &'a DeliverySpec, credential: &'a CachedCredential) {
        let name = credential.resource.secret_name();
        let copy = self.view.secrets.get(name);
        self.plan.outcomes[index].is_foreign = copy.is_some_and(|copy| copy.owner.is_none());
        if let Some(message) = self.conflict(spec, credential, copy.map(Arc::as_ref)) {
            let object = format!("Secret {}/{name}", self.view.namespace);
            let failure = Failure::new(Reason::Conflict, format!("{object} {message}"));
            self.plan.outcomes[index].obstacle = Some(ObjectProblem { object, failure });
            return;
        }
        let ours = copy.filter(|copy| copy.owner.is_some());
        let type_ = credential.resource.spec.target.secret.type_;
        self.plan.outcomes[index].has_copy = ours.is_some_and(|copy| copy.type_ == Some(type_));
        if self.plan.outcomes[index].warning.is_none() {
            self.plan.outcomes[index].warning = ours.and_then(|copy| self.foreign_entry(name, copy));
        }
        let desired = DesiredSecret::for_copy(spec, ours.map(Arc::as_ref));
        let desired = desired.map(|desired| self.accepted(desired, copy.map(Arc::as_ref)));
        if ours.is_some() || desired.is_some() {
            self.claims.insert(name, index);
        }
        let live = self.state.live_reads.get(name).map(|read| &read.found);
        // On demand, a namespace is a target only because a pod needs the Secret.
        let is_left_to_maker = desired.is_some_and(|it| it.shares)
            && matches!(live, Some(LiveSecret::Nothing))
            && !(spec.is_on_demand() || self.view.around.needed.contains(&spec.key));
        if is_left_to_maker {
            // Accounts name it already, so that a pod which the webhook misses pulls as soon as it is made.
            self.plan.outcomes[index].has_copy = true;
            self.owners.insert(name.into(), index);
        }
        if spec.is_suspended() || !self.plan.outcomes[index].has_copy {
            self.leftovers.insert(name.into(), Leftover::Keep);
        }
        let Some(desired) = desired.filter(|_| !is_left_to_maker) else {
            self.plan.outcomes[index].behind.extend(ours.map(|_| name.into()));
            return;
        };
        let operation = match (copy, live) {
            (Some(copy), _) if copy.owner.is_some() => self.refresh(desired, name, copy),
            (Some(copy), _) if copy.is_reclaimable_by(&spec.key) => {
                desired.may_take_back().then(|| Operation::Reclaim(&spec.key, copy.clone()))
            }
            (Some(_), _) if desired.waits_to_replace() => None,
            (Some(copy), _) => Some(Operation::Update(desired, copy.clone())),
            (None, Some(LiveSecret::Nothing)) => Some(Operation::Create(desired)),
            // Create without reading first: the name is most likely free, and that saves a request.
            (None, None) if !desired.adopts() => Some(Operation::Create(desired)),
            (None, _) => Some(Operation::Read),
        };
        let is_written = matches!(operation, None | Some(Operation::DisclaimSecret));
        if is_written && desired.shares && self.plan.outcomes[index].obstacle.is_none() {
            self.plan.outcomes[index].obstacle = self.withheld_entry(name);
        }
        self.plan.changes.extend(operation.map(|operation| Change::of_secret(name.into(), index, operation)));
    }

    /// Why the spec cannot have the Secret that it names, as the rest of a sentence about that Secret.
    fn conflict(
        &self,
        spec: &DeliverySpec,
        credential: &CachedCredential,
        secret: Option<&CachedSecret>,
    ) -> Option<String> {
        let (resource, NamespaceView { namespace, specs, around, .. }) = (&credential.resource, self.view);
        let claimant = self.claims.get(resource.secret_name()).map(|index| &specs[*index].0.key);
        let is_reserved = around.reserves(resource.secret_name());
        let check = OwnershipCheck { key: &spec.key, resource, namespace, is_reserved, secret, claimant };
        check.conflict(|name| around.sources.contains(name)).map(|why| why.to_string())
    }

    /// What a Secret of ours needs, if anything.
    fn refresh(
        &self,
        desired: DesiredSecret<'a>,
        name: &str,
        copy: &Arc<CachedSecret>,
    ) -> Option<Operation<'a>> {
        let desired = match self.withdrawal(desired.owner, copy) {
            None => desired,
            Some(_) if self.has_stuck_strip(desired.owner, name, copy) => {
                DesiredSecret { is_plain: true, leaves_extras: true, ..desired }
            }
            Some(_) => return None,
        };
        let is_given_back = copy.adopted && !desired.shares && !desired.replaces();
        // A Secret's type and immutability cannot be changed, so such a copy is released, and the next plan makes a
        // new one.
        let release =
            || (!copy.deleting).then(|| Operation::Release { copy: copy.clone(), parting: Parting::Remove });
        if !desired.has_type_of(copy) {
            return match copy.shared && !desired.replaces() {
                true => release(),
                false => (!copy.deleting).then(|| Operation::Recreate(desired, copy.clone())),
            };
        }
        let comparison =
            self.state.comparisons.get(name).filter(|known| {
                known.version == copy.version && known.trust == desired.bundle.trust_digest()
            });
        let holds_credential = match comparison {
            _ if !desired.merges() => desired.is_held_by(copy),
            Some(known) => known.holds == Some(desired.bundle.digest),
            None => return Some(Operation::Compare(desired, copy.clone())),
        };
        if !is_given_back
            && holds_credential
            && (desired.is_plain || copy.applied == desired.credential.applied)
            && (!copy.lacks_own_name || copy.immutable || desired.credential.resource.spec.suspend)
        {
            (desired.adopts() && copy.blocks_applies).then_some(Operation::DisclaimSecret)
        } else if is_given_back || copy.immutable {
            release()
        } else {
            Some(Operation::Update(desired, copy.clone()))
        }
    }

    fn note_orphan(&mut self, owner: &ResourceKey, name: &Arc<str>, copy: &Arc<CachedSecret>) {
        if copy.deleting {
            return;
        }
        if self.unknown.len() < MOST_ORPHANS {
            self.unknown.insert(owner.clone());
        }
        let owner = self.unknown.get(owner);
        match restore_wait(copy.created, self.view.around.clock) {
            Some(wait) => self.plan.wake_at = self.plan.wake_at.into_iter().chain([self.now + wait]).min(),
            None => self.plan.orphans.extend(owner.cloned()),
        }
        // Consent goes by the owner's namespace alone, so it is enforced even while the owner is unknown.
        match owner.and_then(|owner| self.withdrawal(owner, copy)) {
            Some(operation) => self.withdraw(None, name, operation),
            None => _ = self.leftovers.insert(name.clone(), Leftover::Keep),
        }
    }

    /// Lets go of a managed Secret that its owner does not ask for, or may not have.
    fn review(&mut self, index: usize, name: &Arc<str>, copy: &Arc<CachedSecret>) {
        self.owners.insert(name.clone(), index);
        let (spec, reach) = &self.view.specs[index];
        let resource = spec.credential().map(|credential| &credential.resource);
        // regcred reads a Secret of this name, and a person may have stored a token in it since it was marked as a
        // copy. It is therefore neither overwritten nor deleted.
        let is_input = self.view.around.reserves(name)
            || resource.is_some_and(|resource| is_own_source(resource, self.view.namespace, name));
        let is_target = *reach == Reach::Target && !is_input;
        let is_leaving = !is_target && !spec.is_suspended();
        if let Some(operation) = self.withdrawal(&spec.key, copy).filter(|_| !is_input) {
            // A copy that is about to be released anyway is not stripped first.
            let operation = if is_leaving { Operation::Withdraw(copy.clone()) } else { operation };
            self.withdraw(Some(index), name, operation);
            if is_leaving || !self.has_stuck_strip(&spec.key, name, copy) {
                return;
            }
        }
        if is_leaving {
            let asks_to_retain = matches!(spec.intent, Intent::Release { retain: true });
            let parting = Parting::of(copy, asks_to_retain, self.accepts(&spec.key), is_input);
            if parting.stays() {
                self.leftovers.insert(name.clone(), Leftover::Disown);
            }
            self.release(index, name, Operation::Release { copy: copy.clone(), parting });
        } else if is_target
            && !self.unproven.contains(&index)
            && resource.is_some_and(|it| it.secret_name() != &**name)
        {
            self.phase_out(index, name, copy);
        } else if spec.is_suspended() || !self.plan.outcomes[index].has_copy {
            self.leftovers.insert(name.clone(), Leftover::Keep);
        }
    }

    /// Keeps a copy under the resource's former Secret name fresh until no account or pod names it. A forged one is
    /// released at once.
    fn phase_out(&mut self, index: usize, name: &Arc<str>, copy: &Arc<CachedSecret>) {
        let spec: &'a DeliverySpec = &self.view.specs[index].0;
        let is_genuine = self.is_genuine(spec, name, copy);
        let desired =
            DesiredSecret::for_copy(spec, Some(copy)).map(|it| DesiredSecret { shares: copy.shared, ..it });
        let desired = desired.map(|desired| self.accepted(desired, Some(copy)));
        if is_genuine && !spec.is_suspended() {
            let refresh = desired
                .filter(|it| it.has_type_of(copy))
                .and_then(|desired| self.refresh(desired, name, copy));
            self.plan
                .changes
                .extend(refresh.map(|operation| Change::of_secret(name.clone(), index, operation)));
        }
        if spec.is_suspended()
            || !self.plan.outcomes[index].has_copy
            || (!is_genuine && spec.bundle().is_none())
        {
            self.leftovers.insert(name.clone(), Leftover::Keep);
        } else if !is_genuine {
            self.release(index, name, Operation::Release { copy: copy.clone(), parting: Parting::Remove });
        } else if !self.view.accounts.iter().any(|(_, account)| account.lists(name)) {
            self.release(index, name, Operation::ReleaseIfUnused(copy.clone()));
        }
    }

    /// Whether regcred made this copy under a former name. Anyone can forge the marks, so its content decides: a
    /// recent credential of the resource's, or the same one as the copy under the present name. The second test
    /// serves a new leader, and is skipped for an emptied credential, which anyone can write.
    fn is_genuine(&mut self, spec: &DeliverySpec, name: &str, copy: &CachedSecret) -> bool {
        let present = spec.credential().and_then(|it| self.view.secrets.get(it.resource.secret_name()));
        let present = present.filter(|_| spec.bundle().is_none_or(|bundle| !bundle.logins.is_empty()));
        let is_like_present = present
            .is_some_and(|present| present.owner == copy.owner && present.credential == copy.credential);
        if is_like_present {
            self.plan.genuine_copies.insert(digest((name, &spec.key)));
        }
        is_like_present || self.holds_credential_of(spec, name, copy)
    }

    /// Whether it holds a recent credential of the resource's, or did when it was last looked at.
    fn holds_credential_of(&mut self, spec: &DeliverySpec, name: &str, copy: &CachedSecret) -> bool {
        let identity = digest((name, &spec.key));
        let holds = self.state.genuine_copies.contains(&identity)
            || spec.recent_credentials.contains(&copy.credential);
        if holds {
            self.plan.genuine_copies.insert(identity);
        }
        holds
    }

    fn release(&mut self, index: usize, name: &Arc<str>, operation: Operation<'a>) {
        if self.view.secrets.get(name).is_some_and(|copy| !copy.deleting) {
            self.releases.push(Change::of_secret(name.clone(), index, operation));
        }
    }

    /// Orders the changes so that tenants take turns. A sync has limited time, and one tenant with many resources
    /// here must not take all of it.
    fn interleave_tenants(&mut self) {
        let mut counts = BTreeMap::<Option<&str>, usize>::new();
        self.plan.changes.sort_by_cached_key(|change| {
            let tenant = change.specs.first().map(|index| &*self.view.specs[*index].0.key.namespace);
            *counts.entry(tenant).and_modify(|count| *count += 1).or_default()
        });
    }
}
