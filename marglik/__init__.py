"""Bayes factors, fast samplers and h-likelihood fits from one model formula."""

from marglik.errors import EstimationError, InputError, ReliabilityWarning
from marglik.interface import datasets
from marglik.interface.bayes_factors import bayes_factor, evidence
from marglik.interface.bayes_results import BayesFactor, Evidence
from marglik.interface.bootstrap_tests import bootstrap_lrt
from marglik.interface.comparing import ModelComparison, compare
from marglik.interface.conditional_draws import conditional_intervals
from marglik.interface.deviance import dic
from marglik.interface.effect_intervals import EffectIntervals, effect_intervals
from marglik.interface.fit_comparison import Anova, anova
from marglik.interface.fit_profile import Profile
from marglik.interface.fit_results import Fit
from marglik.interface.fitting import fit
from marglik.interface.incomplete_fit import IncompleteFit
from marglik.interface.latent_fit import LatentFit
from marglik.interface.marginal_means import MarginalMeans
from marglik.interface.mass_point_fit import MassPointFit
from marglik.interface.nonlinear_fit import NonlinearFit
from marglik.interface.parameter_samples import Bootstrap, ParameterDraws, plot_uncertainty
from marglik.interface.report import VERSION as __version__
from marglik.interface.sampled import Draws, prior_predictive
from marglik.interface.sampling import sample
from marglik.interface.saving.files import load, save
from marglik.interface.sensitivity import Sensitivity, sensitivity
from marglik.interface.simulated_tests import BootstrapTest, LaplaceCheck
from marglik.interface.structured_fit import StructuredFit
from marglik.interface.study import Study
from marglik.interface.tables import read_table
from marglik.interface.whole_fits import CoxFit, MultinomialFit
from marglik.models import logpdf
from marglik.models.custom import CustomModel, Parameter
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel
from marglik.models.own_latent import LatentModel
from marglik.models.priors import (
    JZS,
    LKJ,
    BetaPrime,
    Cauchy,
    Exponential,
    Flat,
    Gamma,
    GPrior,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    Jeffreys,
    LogNormal,
    MultivariateNormal,
    Normal,
    Priors,
    StudentT,
)

__all__ = [
    "JZS",
    "LKJ",
    "Anova",
    "BayesFactor",
    "BetaPrime",
    "Bootstrap",
    "BootstrapTest",
    "Cauchy",
    "CoxFit",
    "CustomModel",
    "Draws",
    "EffectIntervals",
    "EstimationError",
    "Evidence",
    "Exponential",
    "Fit",
    "Flat",
    "GPrior",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "IncompleteFit",
    "InputError",
    "InverseGamma",
    "Jeffreys",
    "LaplaceCheck",
    "LatentFit",
    "LatentModel",
    "LogNormal",
    "MarginalMeans",
    "MassPointFit",
    "Model",
    "ModelComparison",
    "MultinomialFit",
    "MultivariateNormal",
    "NonlinearFit",
    "NonlinearModel",
    "Normal",
    "Parameter",
    "ParameterDraws",
    "Priors",
    "Profile",
    "ReliabilityWarning",
    "Sensitivity",
    "StructuredFit",
    "StudentT",
    "Study",
    "__version__",
    "anova",
    "bayes_factor",
    "bootstrap_lrt",
    "compare",
    "conditional_intervals",
    "datasets",
    "dic",
    "effect_intervals",
    "evidence",
    "fit",
    "load",
    "logpdf",
    "plot_uncertainty",
    "prior_predictive",
    "read_table",
    "sample",
    "save",
    "sensitivity",
]
