# For editors and type checkers, which cannot follow the lazy imports of __init__.py.
from streamlda.analysis.cross_validation.grids import default_grid as default_grid
from streamlda.analysis.cross_validation.leave_one_out import (
    leave_one_out_proba as leave_one_out_proba,
)
from streamlda.analysis.cross_validation.search import cross_validate as cross_validate
from streamlda.analysis.evaluation import evaluate as evaluate
from streamlda.analysis.loadings import coefficients as coefficients
from streamlda.analysis.scatter import fisher_criterion as fisher_criterion
from streamlda.analysis.scatter import scatter_matrices as scatter_matrices
from streamlda.analysis.significance import anova as anova
from streamlda.analysis.significance import box_m as box_m
from streamlda.analysis.significance import canonical_correlations as canonical_correlations
from streamlda.analysis.significance import manova as manova
from streamlda.analysis.stepwise import stepwise as stepwise
from streamlda.analysis.summary import summary as summary
from streamlda.engine.class_stats import ClassStats as ClassStats
from streamlda.engine.collect import accumulate as accumulate
from streamlda.errors import InputError as InputError
from streamlda.errors import StreamLDAWarning as StreamLDAWarning
from streamlda.features.options import Features as Features
from streamlda.models.estimators import LDA as LDA
from streamlda.models.estimators import QDA as QDA
from streamlda.models.estimators import FlexibleLDA as FlexibleLDA
from streamlda.models.estimators import HierarchicalLDA as HierarchicalLDA
from streamlda.models.estimators import KernelLDA as KernelLDA
from streamlda.models.estimators import SparseLDA as SparseLDA
from streamlda.models.registry import load as load
from streamlda.models.several_labels import fit_each as fit_each
from streamlda.report import plot as plot
from streamlda.report.page import write_report as write_report
from streamlda.sources.read import read as read
from streamlda.sources.source import Source as Source

__version__: str
