//! Which of AWS's hosts serve a registry. Pure.

use crate::source::cloud::{is_label, is_number};

#[derive(Debug, PartialEq)]
pub struct Endpoints {
    pub region: String,
    pub sts: String,
    pub ecr: String,
    /// The name under which calls to `ecr` are signed, and the action that gives a password.
    pub service: &'static str,
    pub action: &'static str,
}

/// A part of AWS with domains of its own.
struct Partition {
    region_prefix: &'static str,
    domain: &'static str,
    /// The domains of registries and of APIs that have IPv6 too.
    dual_stack: Option<(&'static str, &'static str)>,
}

/// A region belongs to the first partition whose prefix it has.
const PARTITIONS: [Partition; 7] = [
    Partition {
        region_prefix: "cn-",
        domain: "amazonaws.com.cn",
        dual_stack: Some(("on.amazonwebservices.com.cn", "api.amazonwebservices.com.cn")),
    },
    Partition { region_prefix: "eusc-", domain: "amazonaws.eu", dual_stack: None },
    Partition { region_prefix: "us-iso-", domain: "c2s.ic.gov", dual_stack: None },
    Partition { region_prefix: "us-isob-", domain: "sc2s.sgov.gov", dual_stack: None },
    Partition { region_prefix: "us-isof-", domain: "csp.hci.ic.gov", dual_stack: None },
    Partition { region_prefix: "eu-isoe-", domain: "cloud.adc-e.uk", dual_stack: None },
    Partition { region_prefix: "", domain: "amazonaws.com", dual_stack: Some(("on.aws", "api.aws")) },
];

impl Endpoints {
    /// `host` is `ACCOUNT.dkr.ecr[-fips].REGION.DOMAIN`, or the same with `dkr-ecr` for dual stack, or ECR
    /// Public's.
    pub fn of(host: &str) -> Option<Self> {
        if host == "public.ecr.aws" {
            return Some(Self {
                region: "us-east-1".to_owned(),
                sts: "sts.us-east-1.amazonaws.com".to_owned(),
                ecr: "api.ecr-public.us-east-1.amazonaws.com".to_owned(),
                service: "ecr-public",
                action: "SpencerFrontendService.GetAuthorizationToken",
            });
        }
        let (account, rest) = host.split_once(".dkr")?;
        let (separator, rest) = rest.split_at_checked(1)?;
        let [service, region, domain] = rest.splitn(3, '.').collect::<Vec<_>>()[..] else { return None };
        let fips = service.strip_prefix("ecr").filter(|fips| matches!(*fips, "" | "-fips"))?;
        if account.len() != 12 || !is_number(account) || !is_region(region) {
            return None;
        }
        let partition = PARTITIONS.iter().find(|partition| region.starts_with(partition.region_prefix))?;
        let (sts, ecr) = match (separator, partition.dual_stack) {
            (".", _) if domain == partition.domain => {
                // GovCloud's STS has no separate FIPS host name.
                let sts_fips = if region.starts_with("us-gov-") { "" } else { fips };
                (format!("sts{sts_fips}.{region}.{domain}"), format!("api.ecr{fips}.{region}.{domain}"))
            }
            ("-", Some((registries, apis))) if domain == registries => {
                (format!("sts{fips}.{region}.{apis}"), format!("ecr{fips}.{region}.{apis}"))
            }
            _ => return None,
        };
        let action = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
        Some(Self { region: region.to_owned(), sts, ecr, service: "ecr", action })
    }
}

/// Whether it is spelled like a region. Other labels could lead to hosts that AWS's customers run:
/// `sts.s3-us-west-2.amazonaws.com` is somebody's bucket.
fn is_region(text: &str) -> bool {
    let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    match &text.split('-').collect::<Vec<_>>()[..] {
        [words @ .., number] => {
            is_label(text) && words.len() >= 2 && words.iter().all(is_word) && is_number(number)
        }
        [] => false,
    }
}
