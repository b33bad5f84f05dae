from .batch import detect_files as detect_files
from .batch import name_files as name_files
from .batch import segment_files as segment_files
from .classifiers.bayesian_merge import WordMerger as WordMerger
from .classifiers.gaussian import GaussianClassModels as GaussianClassModels
from .classifiers.kernel import KernelClassifier as KernelClassifier
from .classifiers.logistic import SoftmaxClassifier as SoftmaxClassifier
from .classifiers.nearest_mean import NearestMean as NearestMean
from .classifiers.neighbours import NearestNeighbours as NearestNeighbours
from .classifiers.supervised_lle import SupervisedLLE as SupervisedLLE
from .datasets import Example as Example
from .datasets import read_dataset as read_dataset
from .evaluation import evaluate as evaluate
from .methods.words.estimators import VisualDictionary as VisualDictionary
from .model import Model as Model
from .model import Teacher as Teacher
from .model import load as load
from .model import train as train
from .runtime.errors import SightwordError as SightwordError
from .tasks.detection.found import Detection as Detection
from .tasks.naming.examples import TaughtExample as TaughtExample
from .tasks.naming.namer import Answer as Answer
from .tasks.segmentation.task import Segmentation as Segmentation
from .tasks.selection import select as select
from .training.labels import ClassView as ClassView
from .tuning import tune as tune

__version__: str
